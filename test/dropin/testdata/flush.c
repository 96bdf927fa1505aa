/* Flush and Atomic Write, as a program built with a newer rdma-core than the drop-in's calls them. */
#include <fcntl.h>
#include <sys/mman.h>

#include "check.h"

#ifndef HEADERS_HAVE_FLUSH
#define IBV_WC_FLUSH 8
#define IBV_ACCESS_FLUSH_GLOBAL (1 << 8)
#define IBV_ACCESS_FLUSH_PERSISTENT (1 << 9)
#define IBV_QP_EX_WITH_FLUSH (1 << 11)
#define IBV_FLUSH_GLOBAL 1
#define IBV_FLUSH_PERSISTENT 2
#define IBV_FLUSH_RANGE 0
#define IBV_FLUSH_MR 1
typedef void flush_fn(struct ibv_qp_ex *, uint32_t, uint64_t, size_t, uint8_t, uint8_t);
#define ibv_wr_flush(qp, ...) ((flush_fn **)&(qp)->wr_abort)[2](qp, __VA_ARGS__)
#endif

#define FLUSH_ACCESS (IBV_ACCESS_FLUSH_GLOBAL | IBV_ACCESS_FLUSH_PERSISTENT)
#define FILE_SIZE (64 << 10)

static struct end near, far;

/* Connects a fresh pair, whose far QP has the given rights besides the usual ones. */
static void connect_pair(unsigned int access)
{
	near = new_end_on(open_device()), far = new_end_on(open_device());
	near.more_ops = IBV_QP_EX_WITH_FLUSH | IBV_QP_EX_WITH_ATOMIC_WRITE;
	far.more_access = access;
	add_qp(&near);
	add_qp(&far);
	join(&near, &far);
}

/* Posts one ibv_wr_* request. It gives the completion's status, or a negative errno. */
#define RUN(call, completion, ...) ({ \
	struct ibv_qp_ex *qp_ = CHECK(ibv_qp_to_qp_ex(near.qp)); \
	ibv_wr_start(qp_); \
	qp_->wr_id = __LINE__; \
	qp_->wr_flags = IBV_SEND_SIGNALED; \
	call(qp_, __VA_ARGS__); \
	int result_ = -ibv_wr_complete(qp_); \
	if (!result_) { \
		struct ibv_wc wc_ = next_completion(&near); \
		CHECK(wc_.wr_id == qp_->wr_id && wc_.opcode == (completion)); \
		result_ = wc_.status; \
	} \
	result_; \
})
#define ATOMIC_WRITE(target, word) RUN(ibv_wr_atomic_write, IBV_WC_ATOMIC_WRITE, far.mr->rkey, (uintptr_t)(target), word)
#define FLUSH(mr, addr, ...) RUN(ibv_wr_flush, IBV_WC_FLUSH, (mr)->rkey, (uintptr_t)(addr), __VA_ARGS__)

static char *map_file(const char *folder, int flags, char *path)
{
	sprintf(path, "%s/flush-XXXXXX", folder);
	int fd = mkstemp(path);

	CHECK(fd >= 0 && !ftruncate(fd, FILE_SIZE));
	char *data = mmap(NULL, FILE_SIZE, PROT_READ | PROT_WRITE, flags, fd, 0);
	CHECK(data != MAP_FAILED);
	return data;
}

/* Says whether a mapping has pages that the kernel has yet to write to its file. */
static bool is_dirty(void *mapping)
{
	FILE *maps = CHECK(fopen("/proc/self/smaps", "r"));
	char line[512];
	long dirty = 0, size;
	void *start = NULL, *from, *to;

	while (fgets(line, sizeof line, maps)) {
		if (sscanf(line, "%p-%p", &from, &to) == 2)
			start = from;
		else if (start == mapping && sscanf(line, "%*[A-Za-z]_Dirty: %ld", &size) == 1)
			dirty += size;
	}
	fclose(maps);
	return dirty;
}

CASE(the_device_announces_them)
{
	struct ibv_device_attr_ex attr;

	CHECK(!ibv_query_device_ex(open_device(), NULL, &attr) && (attr.device_cap_flags_ex >> 38 & 7) == 7);
}

CASE(atomic_write_keeps_its_byte_order)
{
	connect_pair(0);
	CHECK(ATOMIC_WRITE(far.data + 8, "01234567") == IBV_WC_SUCCESS && !far.data[7] && !strcmp(far.data + 8, "01234567"));
	CHECK(ATOMIC_WRITE(far.data, NULL) == -EINVAL);
	CHECK(ATOMIC_WRITE(far.data + 1, "unevenly") == IBV_WC_REM_INV_REQ_ERR && !far.data[1]);
}

CASE(global_flush)
{
	connect_pair(FLUSH_ACCESS);
	struct ibv_mr *mr = CHECK(ibv_reg_mr(far.pd, far.data, 100, IBV_ACCESS_FLUSH_GLOBAL));

	CHECK(FLUSH(mr, far.data + 10, 90, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE) == IBV_WC_SUCCESS);
	CHECK(FLUSH(mr, far.data, 101, IBV_FLUSH_GLOBAL, IBV_FLUSH_MR) == IBV_WC_SUCCESS);
	CHECK(FLUSH(mr, far.data, 101, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE) == IBV_WC_REM_ACCESS_ERR);
}

CASE(bad_flushes)
{
	connect_pair(FLUSH_ACCESS);
	CHECK(FLUSH(far.mr, far.data, 1, 4, IBV_FLUSH_RANGE) == -EINVAL);
	CHECK(FLUSH(far.mr, far.data, 1, IBV_FLUSH_GLOBAL, 2) == -EINVAL);
	CHECK(FLUSH(far.mr, far.data, 1ull << 32, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE) == -EINVAL);

	/* Both the region and the QP must have the right. */
	for (int qp_has_it = 0; qp_has_it < 2; qp_has_it++) {
		connect_pair(qp_has_it ? FLUSH_ACCESS : 0);
		struct ibv_mr *mr = CHECK(ibv_reg_mr(far.pd, far.data, 1, IBV_ACCESS_FLUSH_GLOBAL));
		CHECK(FLUSH(mr, far.data, 1, qp_has_it ? IBV_FLUSH_PERSISTENT : IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE) == IBV_WC_REM_ACCESS_ERR);
	}
}

CASE(persistent_flush_writes_the_file)
{
	char path[100], *file = map_file("/var/tmp", MAP_SHARED, path);
	const uintptr_t iova = (uintptr_t)file + 100, offset = 5 * 4096 - 104; /* the Write straddles two pages */

	connect_pair(FLUSH_ACCESS);
	struct ibv_mr *mr = ibv_reg_mr(far.pd, file + 100, FILE_SIZE - 100, ALL_ACCESS | FLUSH_ACCESS);
	CHECK(!unlink(path) && mr && !msync(file, FILE_SIZE, MS_SYNC));
	for (int level = IBV_FLUSH_RANGE; level <= IBV_FLUSH_MR; level++) {
		sprintf(near.data, "level %d", level);
		CHECK(write_to(&near, near.mr->lkey, near.data, mr->rkey, (void *)(iova + offset)) == IBV_WC_SUCCESS);
		CHECK(FLUSH(mr, iova + offset, level ? 0 : 8, IBV_FLUSH_PERSISTENT, level) == IBV_WC_SUCCESS);
		CHECK(!is_dirty(file) && !strcmp(file + 100 + offset, near.data));
	}
	FAILS_WITH(EOPNOTSUPP, ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, far.data, 1, 0));
	CHECK(!ibv_dereg_mr(mr));
}

CASE(only_files_are_persistent)
{
	struct end e = new_end();
	char paths[2][100], *volatile_memory[] = {
		e.data,
		mmap(NULL, FILE_SIZE, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0),
		map_file("/var/tmp", MAP_PRIVATE, paths[0]),
		map_file("/dev/shm", MAP_SHARED, paths[1]),
	};

	for (int i = 0; i < 4; i++)
		FAILS_WITH(EINVAL, !ibv_reg_mr(e.pd, volatile_memory[i], 1, IBV_ACCESS_FLUSH_PERSISTENT));
	CHECK(!unlink(paths[0]) && !unlink(paths[1]));
}
