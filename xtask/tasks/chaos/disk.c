/* Loaded into the workers with LD_PRELOAD. Files in the folder CHAOS_ORDERS say what goes wrong:
 *
 *   before, after   the next sync kills the process, before or after it takes effect
 *   full            writes to the home fail, after half of their bytes
 *   careless        syncs of trail segments do nothing
 *
 * Each sync leaves a note under the file's inode in CHAOS_SYNCED, of what a power loss would keep:
 * the length of a segment, or the content of the end file. */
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

int fsync(int file) {
    char link[64];
    if (ordered("before", 1)) kill(getpid(), SIGKILL);
    if (!(ordered("careless", 0) && path_has(file, ".trail", link))) note(file);
    if (ordered("after", 1)) kill(getpid(), SIGKILL);
    return 0;
}

int fdatasync(int file) { return fsync(file); }

ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t offset) {
    char link[64];
    if (!ordered("full", 0) || !path_has(file, ".trail", link)) return syscall(SYS_pwrite64, file, bytes, count, offset);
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
