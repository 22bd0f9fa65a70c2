/* Loaded into the workers with LD_PRELOAD. Files in the folder CHAOS_ORDERS say what goes wrong:
 *
 *   before, after   the next sync kills the process, before or after it takes effect
 *   failing         the next sync of new bytes in a trail segment fails
 *   full            writes to the home fail, after half of their bytes
 *   careless        syncs of trail segments do nothing
 *
 * Each sync leaves a note under the file's inode in CHAOS_SYNCED, of what a power loss would keep:
 * the length of a segment, or the content of the end file.
 *
 * As on Linux, the bytes of a failed sync stay readable, and no later sync writes them. The file
 * "unwritten" in CHAOS_ORDERS holds their inode, offset and end until they are written again. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { END_FILE_BYTES = 568 };

static int ordered(const char *name, int once) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("CHAOS_ORDERS"), name);
    return (once ? unlink(path) : access(path, F_OK)) == 0;
}

static int path_has(int file, const char *part, char *link) {
    char path[PATH_MAX] = {0};
    sprintf(link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, part);
}

static void note(int file) {
    char link[64], draft[PATH_MAX], path[PATH_MAX], content[END_FILE_BYTES];
    struct stat status;
    if (!path_has(file, "/trail/", link) || fstat(file, &status) || !S_ISREG(status.st_mode)) return;
    int reader = open(link, O_RDONLY), length = read(reader, content, sizeof content);
    close(reader);
    if (length < 8 || memcmp(content, "PISTEEND", 8)) length = sprintf(content, "%ld", (long)status.st_size);
    snprintf(draft, sizeof draft, "%s/draft", getenv("CHAOS_SYNCED"));
    snprintf(path, sizeof path, "%s/%lu", getenv("CHAOS_SYNCED"), (unsigned long)status.st_ino);
    int writer = open(draft, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    syscall(SYS_write, writer, content, length);
    close(writer);
    rename(draft, path);
}

/* Reads up to three numbers from a file, and returns how many it has. */
static int read_numbers(const char *folder, const char *name, long numbers[3]) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv(folder), name);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    int count = fscanf(file, "%ld %ld %ld", numbers, numbers + 1, numbers + 2);
    fclose(file);
    return count;
}

static void note_unwritten(long inode, long from, long end) {
    char draft[PATH_MAX], path[PATH_MAX], content[64];
    snprintf(draft, sizeof draft, "%s/draft", getenv("CHAOS_ORDERS"));
    snprintf(path, sizeof path, "%s/unwritten", getenv("CHAOS_ORDERS"));
    int writer = open(draft, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    syscall(SYS_write, writer, content, sprintf(content, "%ld %ld %ld", inode, from, end));
    close(writer);
    rename(draft, path);
}

static int sync_fails(int file) {
    char link[64], inode[32];
    long synced[3];
    struct stat status;
    if (!ordered("failing", 0) || !path_has(file, ".trail", link) || fstat(file, &status)) return 0;
    sprintf(inode, "%lu", (unsigned long)status.st_ino);
    if (read_numbers("CHAOS_SYNCED", inode, synced) != 1 || status.st_size <= synced[0]) return 0;
    note_unwritten(status.st_ino, synced[0], status.st_size);
    return ordered("failing", 1);
}

static void note_write(int file, long from, long end) {
    long unwritten[3];
    struct stat status;
    if (read_numbers("CHAOS_ORDERS", "unwritten", unwritten) != 3 || fstat(file, &status)) return;
    if ((long)status.st_ino == unwritten[0] && from <= unwritten[1] && end > unwritten[1])
        note_unwritten(unwritten[0], end, unwritten[2]);
}

int fsync(int file) {
    char link[64];
    if (ordered("before", 1)) kill(getpid(), SIGKILL);
    if (sync_fails(file)) {
        errno = EIO;
        return -1;
    }
    if (!(ordered("careless", 0) && path_has(file, ".trail", link))) note(file);
    if (ordered("after", 1)) kill(getpid(), SIGKILL);
    return 0;
}

int fdatasync(int file) { return fsync(file); }

ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t offset) {
    char link[64];
    if (!ordered("full", 0) || !path_has(file, ".trail", link)) {
        note_write(file, offset, offset + count);
        return syscall(SYS_pwrite64, file, bytes, count, offset);
    }
    syscall(SYS_pwrite64, file, bytes, count / 2, offset);
    errno = ENOSPC;
    return -1;
}

ssize_t write(int file, const void *bytes, size_t count) {
    char link[64];
    if (!ordered("full", 0) || !path_has(file, "/state/", link)) return syscall(SYS_write, file, bytes, count);
    syscall(SYS_write, file, bytes, count / 2);
    errno = ENOSPC;
    return -1;
}
