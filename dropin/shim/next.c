/* Finds the libc functions that the shim hides. */
#include <dlfcn.h>
#include <stdio.h>

#include "shim.h"

void *find_next(void *_Atomic *cache, const char *name)
{
	int saved = errno;
	/* Newer glibc keeps __xstat and its kin only under the version that first had them. */
	static const char *const versions[] = { "GLIBC_2.2.5", "GLIBC_2.4", "GLIBC_2.17" };
	void *next = dlsym(RTLD_NEXT, name);

	for (size_t i = 0; !next && i < LENGTH(versions); i++)
		next = dlvsym(RTLD_NEXT, name, versions[i]);
	if (!next) {
		fprintf(stderr, "farwire: the C library has no %s\n", name);
		abort();
	}
	errno = saved;
	return *cache = next;
}
