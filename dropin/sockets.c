/*
 * Goes in front of rdma-core's librspreload.so, under "farwire run --sockets".
 * It turns calls that the library misses or mishandles into ones that it serves.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdarg.h>
#include <stdbool.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define NEXT(name) ({ \
	static void *_Atomic next_; \
	(__typeof__(&name))(next_ ?: (next_ = dlsym(RTLD_NEXT, #name))); \
})

static bool is_rsocket(int fd)
{
	enum { SOL_RDMA = 0x10000, RDMA_SQSIZE = 0 };
	int saved = errno, size;
	bool answers = !getsockopt(fd, SOL_RDMA, RDMA_SQSIZE, &size, &(socklen_t){ sizeof size });

	errno = saved;
	return answers;
}

/* Large-file builds use this name, which some builds of the library lack. Their sockets would all block. */
int fcntl64(int fd, int command, ...)
{
	va_list rest;

	va_start(rest, command);
	void *argument = va_arg(rest, void *);
	va_end(rest);
	return fcntl(fd, command, argument);
}

/* Datagram rsockets make address handles with no GID, which RoCE cannot use. */
int socket(int domain, int type, int protocol)
{
	if ((type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) == SOCK_DGRAM)
		return syscall(SYS_socket, domain, type, protocol);
	return NEXT(socket)(domain, type, protocol);
}

/* The library gives the peer's address from the first connect on, and none before. */
static bool has_peer(int fd)
{
	struct sockaddr_storage peer = {};

	return !getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){ sizeof peer }) && peer.ss_family != AF_UNSPEC;
}

/*
 * A program may connect again to learn how the first try has gone. The library
 * would then list the socket twice, and go on using it after it is closed.
 */
int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t size)
{
	struct pollfd progress = { .fd = fd, .events = POLLOUT };
	int error = 0;

	if (!is_rsocket(fd) || !has_peer(fd))
		return NEXT(connect)(fd, address, size);
	if (poll(&progress, 1, 0) <= 0)
		error = EALREADY;
	else if (progress.revents & POLLERR)
		getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){ sizeof error });
	errno = error ?: EISCONN;
	return -1;
}
