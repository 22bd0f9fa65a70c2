import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.util.Properties;
import java.util.concurrent.atomic.AtomicLong;

/** Has Debezium's embedded engine turn a number of changes into JSON, and discards them. Arguments: COUNT KEY=VALUE... */
public class Drain {
    private static final String SETTINGS = """
        name=drain
        offset.storage=org.apache.kafka.connect.storage.MemoryOffsetBackingStore
        topic.prefix=drain
        database.hostname=127.0.0.1
        snapshot.mode=no_data
        tombstones.on.delete=false
        converter.schemas.enable=false
        max.batch.size=8192
        max.queue.size=32768
        poll.interval.ms=10
        """;

    public static void main(String[] arguments) throws Exception {
        var settings = new Properties();
        settings.load(new java.io.StringReader(SETTINGS + String.join("\n", arguments)));
        var left = new AtomicLong(Long.parseLong(arguments[0]));
        DebeziumEngine.create(Json.class)
            .using(settings)
            .using((succeeded, message, cause) -> {
                System.out.println(message);
                Runtime.getRuntime().halt(1);
            })
            .notifying((changes, committer) -> {
                for (var change : changes) {
                    committer.markProcessed(change);
                }
                committer.markBatchFinished();
                if (left.addAndGet(-changes.size()) <= 0) {
                    Runtime.getRuntime().halt(0);
                }
            })
            .build()
            .run();
    }
}
