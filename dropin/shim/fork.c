/*
 * A forked child has copies of the device's descriptors, but not the threads
 * that serve them. Left open, they would keep the parent's share of the UDP port,
 * its listeners and its lifelines alive after the parent had gone.
 *
 * Go opens them by direct system calls, so they are known here by their names.
 * All of this must be safe in the child of a threaded program.
 */
#include <dirent.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include "shim.h"

union address {
	struct sockaddr any;
	struct sockaddr_un local;
	struct sockaddr_in6 ip; /* the port is where IPv4 has it too */
};

static bool has_our_name(const union address *address)
{
	static const char prefix[] = "\0farwire/";

	return !memcmp(address->local.sun_path, prefix, sizeof prefix - 1);
}

/* Package lifeline marks its TCP sockets with the last digits of this timeout. */
static bool is_lifeline(int fd)
{
	unsigned int milliseconds;
	socklen_t size = sizeof milliseconds;

	return !getsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &milliseconds, &size) && milliseconds % 1000 == 791;
}

static bool is_device_socket(int fd)
{
	union address address = {};
	socklen_t size = sizeof address;
	int type;

	if (getsockname(fd, &address.any, &size))
		return false;
	if (address.any.sa_family == AF_UNIX) {
		size = sizeof address;
		return has_our_name(&address) || (!getpeername(fd, &address.any, &size) && has_our_name(&address));
	}
	if (is_lifeline(fd))
		return true;
	size = sizeof type;
	return (address.any.sa_family == AF_INET || address.any.sa_family == AF_INET6) &&
	       shared.udp_port && ntohs(address.ip.sin6_port) == shared.udp_port &&
	       !getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &size) && type == SOCK_DGRAM;
}

static bool is_device_file(int directory, const char *name)
{
	static const char prefix[] = "/memfd:farwire-";
	char target[sizeof prefix - 1];

	return readlinkat(directory, name, target, sizeof target) == sizeof target && !memcmp(target, prefix, sizeof target);
}

void close_device_fds(void)
{
	_Alignas(struct dirent64) char entries[4096];
	int directory = syscall(SYS_openat, AT_FDCWD, "/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	long size;

	if (directory < 0)
		return;
	while ((size = syscall(SYS_getdents64, directory, entries, sizeof entries)) > 0) {
		struct dirent64 *entry;

		for (char *at = entries; at < entries + size; at += entry->d_reclen) {
			entry = (struct dirent64 *)at;
			int fd = atoi(entry->d_name);
			if (entry->d_name[0] != '.' && (is_device_socket(fd) || is_device_file(directory, entry->d_name)))
				close(fd);
		}
	}
	close(directory);
}
