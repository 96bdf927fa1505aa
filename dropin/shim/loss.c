/*
 * Tells the core when registered memory goes away.
 *
 * A NIC pins a region's pages, so a late request reaches them and not whatever
 * has their address by then. We cannot pin, so the core puts a hole in the
 * region before its pages go. mapping.c and heap.c see that coming. What goes
 * behind the C library's back is caught here, when the device touches it.
 *
 * A thread of the core does the work, as the caller may be a signal handler or
 * hold its allocator's lock.
 */
#include <sys/mman.h>
#include <sys/syscall.h>

#include "shim.h"

static pthread_mutex_t reporting = PTHREAD_MUTEX_INITIALIZER;

uintptr_t page_floor(uintptr_t address)
{
	return address & -(uintptr_t)getpagesize();
}

uintptr_t page_ceiling(uintptr_t address)
{
	return page_floor(address + getpagesize() - 1);
}

/* A scan costs less than the system call that it comes before. */
static bool overlaps(uintptr_t start, uintptr_t end, bool on_demand_too)
{
	for (uint32_t i = 0, count = __atomic_load_n(&shared.range_count, __ATOMIC_ACQUIRE); i < count; i++) {
		volatile struct fw_range *range = &shared.ranges[i];

		if (range->start < end && start < range->end && (on_demand_too || !range->on_demand))
			return true;
	}
	return false;
}

bool is_registered(uintptr_t start, uintptr_t end)
{
	return start < end && watches_memory() && overlaps(start, end, false);
}

uint64_t next_serial(void)
{
	return __atomic_add_fetch(&shared.serial, 1, __ATOMIC_SEQ_CST);
}

bool report_loss(struct fw_loss loss)
{
	int saved = errno, cancel_state;

	loss.end = page_ceiling(loss.end);
	if (loss.start != page_floor(loss.start) || !is_registered(loss.start, loss.end))
		return false;
	in_core++;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	pthread_mutex_lock(&reporting);
	shared.loss = loss;
	__atomic_store_n(&shared.loss_waits, 1, __ATOMIC_SEQ_CST);
	sem_post(&shared.loss_begun);
	while (sem_wait(&shared.loss_done))
		;
	pthread_mutex_unlock(&reporting);
	pthread_setcancelstate(cancel_state, NULL);
	leave_core();
	errno = saved;
	return true;
}

/* A forked child starts with no regions, and a new core. */
void forget_regions(void)
{
	shared.range_count = shared.loss_waits = shared.patches_made = shared.patches_undone = 0;
	reporting = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

/*
 * The device cannot stop in the middle of a copy. So it gets a blank page to
 * finish on, which the core takes away again once the region has its hole. The
 * device touches memory under one lock, so only one thread is ever here.
 */
bool patch_fault(const siginfo_t *info)
{
	uintptr_t page = page_floor((uintptr_t)info->si_addr);
	const int blank = MAP_PRIVATE | MAP_ANONYMOUS;
	size_t size = getpagesize();
	long aside = 0;

	if (!(in_core || is_core_thread) || !page || !overlaps(page, page + size, true) ||
	    shared.patches_made - __atomic_load_n(&shared.patches_undone, __ATOMIC_ACQUIRE) == FW_MAX_PATCHES)
		return false;
	if (info->si_signo == SIGBUS || info->si_code != SEGV_MAPERR) {
		aside = syscall(SYS_mmap, 0, size, PROT_NONE, blank, -1, 0);
		if (aside == -1 || syscall(SYS_mremap, page, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, aside) == -1)
			return false;
	}
	if (syscall(SYS_mmap, page, size, PROT_READ | PROT_WRITE, blank | MAP_FIXED_NOREPLACE, -1, 0) != (long)page)
		return errno == EEXIST; /* another thread has just mapped something there */
	shared.patches[shared.patches_made % FW_MAX_PATCHES] = (struct fw_patch){ page, aside };
	__atomic_add_fetch(&shared.patches_made, 1, __ATOMIC_RELEASE);
	sem_post(&shared.loss_begun);
	return true;
}
