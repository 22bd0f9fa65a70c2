/* Loaded into a capture with LD_PRELOAD. While the file FAILING_SYNC_ORDER exists, the next sync of
 * a trail segment with new bytes fails as it does on Linux: those bytes stay readable, and no later
 * sync writes them. Their offset and end stand in the file FAILING_SYNC_LOST until they are written again. */
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static long synced_end, lost_from, lost_end;

static int is_segment(int file) {
    char link[64], path[PATH_MAX] = {0};
    sprintf(link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, ".trail");
}

int fsync(int file) {
    struct stat status;
    if (!is_segment(file) || fstat(file, &status)) return 0;
    if (synced_end && status.st_size > synced_end && unlink(getenv("FAILING_SYNC_ORDER")) == 0) {
        FILE *lost = fopen(getenv("FAILING_SYNC_LOST"), "w");
        fprintf(lost, "%ld %ld", lost_from = synced_end, lost_end = status.st_size);
        fclose(lost);
        errno = EIO;
        return -1;
    }
    synced_end = status.st_size;
    return 0;
}

int fdatasync(int file) { return fsync(file); }

ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t offset) {
    if (is_segment(file) && offset <= lost_from && offset + (long)count >= lost_end) unlink(getenv("FAILING_SYNC_LOST"));
    return syscall(SYS_pwrite64, file, bytes, count, offset);
}
