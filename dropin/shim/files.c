/*
 * The files that the kernel would provide.
 *
 * /dev/infiniband/rdma_cm is emulated under the system's own librdmacm, which
 * sends its commands with write(). /sys/class/infiniband is redirected to a
 * folder that the core fills.
 */
#include <fcntl.h>
#include <limits.h>
#include <rdma/rdma_user_cm.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "shim.h"

#define CM_DEVICE "/dev/infiniband/rdma_cm"
#define SYSFS_CLASSES "/sys/class"

static bool is_get_event(const void *command, size_t size)
{
	struct rdma_ucm_cmd_hdr header;

	if (size < sizeof header)
		return false;
	memcpy(&header, command, sizeof header);
	return header.cmd == RDMA_USER_CM_CMD_GET_EVENT;
}

static int run_cm_command(int fd, const void *command, size_t size)
{
	bool waits = is_get_event(command, size);
	int error;

	do {
		if (waits && (error = await_event(fd)))
			break;
		error = CORE(cm_command, fd, (void *)command, size);
	} while (waits && error == EAGAIN);
	return error;
}

ssize_t write(int fd, const void *data, size_t size)
{
	if (size <= sizeof(uint64_t) || event_fd_kind(fd) != CM_EVENTS)
		return NEXT(write)(fd, data, size);
	return as_errno(run_cm_command(fd, data, size)) ? -1 : (ssize_t)size;
}

int close(int fd)
{
	if (forget_event_fd(fd))
		RELEASE(cm_close, fd);
	return NEXT(close)(fd);
}

/* dlsym is not safe in a signal handler, where these two may first be called. */
__attribute__((constructor)) static void find_write_and_close(void)
{
	int saved = errno;

	if (write(-1, "", 0) < 0)
		close(-1);
	errno = saved;
}

/* Where the kernel has the real device, librdmacm insists on its number. */
static dev_t cm_device_number(void)
{
	unsigned int major, minor;
	FILE *file = fopen(SYSFS_CLASSES "/misc/rdma_cm/dev", "re");
	bool known = file && fscanf(file, "%u:%u", &major, &minor) == 2;

	if (file)
		fclose(file);
	return known ? makedev(major, minor) : 0;
}

static int disguise(int result, int fd, struct stat *status)
{
	if (!result && event_fd_kind(fd) == CM_EVENTS) {
		status->st_mode = S_IFCHR | 0666;
		status->st_rdev = cm_device_number();
	}
	return result;
}

/* Each hook gets its name from the assembler, since the headers declare some of these and rename others. */

#define FSTAT(name) \
	int hook_##name(int fd, struct stat *status) __asm__(#name); \
	int hook_##name(int fd, struct stat *status) \
	{ \
		return disguise(NEXT_AS(__typeof__(&hook_##name), #name)(fd, status), fd, status); \
	}

#define VERSIONED_FSTAT(name) \
	int hook_##name(int version, int fd, struct stat *status) __asm__(#name); \
	int hook_##name(int version, int fd, struct stat *status) \
	{ \
		return disguise(NEXT_AS(__typeof__(&hook_##name), #name)(version, fd, status), fd, status); \
	}

FSTAT(fstat)
FSTAT(fstat64)
VERSIONED_FSTAT(__fxstat)
VERSIONED_FSTAT(__fxstat64)

/* Every function that takes a path has at most five arguments, all passed in integer registers. */
typedef intptr_t word;
typedef word path_fn(word, word, word, word, word);

static bool has_prefix(const char *path, const char *prefix)
{
	return path && !strncmp(path, prefix, strlen(prefix));
}

static __attribute__((noinline)) word call_in_sysfs(path_fn *next, word *args, int at)
{
	char path[PATH_MAX];
	const char *rest = (char *)args[at] + strlen(SYSFS_CLASSES);

	if (!CORE(sysfs_root, path, sizeof path) && strlen(path) + strlen(rest) < sizeof path)
		args[at] = (word)strcat(path, rest);
	return next(args[0], args[1], args[2], args[3], args[4]);
}

static word call_with_path(path_fn *next, word *args, int at, bool returns_fd)
{
	const char *path = (char *)args[at];

	if (has_prefix(path, SYSFS_CLASSES "/infiniband") && !in_core)
		return call_in_sysfs(next, args, at);
	if (has_prefix(path, CM_DEVICE) && returns_fd)
		return new_event_fd(CM_EVENTS);
	/* UCX and libfabric look for these before they trust the device list. */
	if (has_prefix(path, CM_DEVICE) || has_prefix(path, "/dev/infiniband/uverbs0"))
		args[at] = (word) "/dev/null";
	return next(args[0], args[1], args[2], args[3], args[4]);
}

#define WITH_PATH(name, at, returns_fd) \
	path_fn hook_##name __asm__(#name); \
	word hook_##name(word a, word b, word c, word d, word e) \
	{ \
		return call_with_path(NEXT_AS(path_fn *, #name), (word[]){ a, b, c, d, e }, at, returns_fd); \
	}

WITH_PATH(open, 0, true)
WITH_PATH(open64, 0, true)
WITH_PATH(__open_2, 0, true)
WITH_PATH(__open64_2, 0, true)
WITH_PATH(openat, 1, true)
WITH_PATH(openat64, 1, true)
WITH_PATH(fopen, 0, false)
WITH_PATH(fopen64, 0, false)
WITH_PATH(opendir, 0, false)
WITH_PATH(scandir, 0, false)
WITH_PATH(scandir64, 0, false)
WITH_PATH(access, 0, false)
WITH_PATH(faccessat, 1, false)
WITH_PATH(realpath, 0, false)
WITH_PATH(__realpath_chk, 0, false)
WITH_PATH(stat, 0, false)
WITH_PATH(stat64, 0, false)
WITH_PATH(lstat, 0, false)
WITH_PATH(lstat64, 0, false)
WITH_PATH(fstatat, 1, false)
WITH_PATH(fstatat64, 1, false)
WITH_PATH(statx, 1, false)
WITH_PATH(__xstat, 1, false)
WITH_PATH(__xstat64, 1, false)
WITH_PATH(__lxstat, 1, false)
WITH_PATH(__lxstat64, 1, false)
