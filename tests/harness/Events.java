import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.PrintStream;
import java.util.Properties;

/** Writes the events of Debezium's SQL Server connector to events.jsonl. Arguments: KEY=VALUE... */
public class Events {
    private static final String SETTINGS = """
        name=events
        connector.class=io.debezium.connector.sqlserver.SqlServerConnector
        offset.storage=org.apache.kafka.connect.storage.MemoryOffsetBackingStore
        schema.history.internal=io.debezium.relational.history.MemorySchemaHistory
        topic.prefix=events
        driver.trustServerCertificate=true
        table.include.list=dbo.*
        include.schema.changes=false
        tombstones.on.delete=false
        converter.schemas.enable=false
        errors.max.retries=0
        poll.interval.ms=50
        """;

    public static void main(String[] arguments) throws Exception {
        var settings = new Properties();
        settings.load(new java.io.StringReader(SETTINGS + String.join("\n", arguments)));
        var file = new PrintStream("events.jsonl", "UTF-8");
        DebeziumEngine.create(Json.class)
            .using(settings)
            .using((succeeded, message, cause) -> {
                System.out.println(message);
                if (cause != null) {
                    cause.printStackTrace();
                }
                Runtime.getRuntime().halt(1);
            })
            .notifying(change -> file.println(change.value()))
            .build()
            .run();
    }
}
