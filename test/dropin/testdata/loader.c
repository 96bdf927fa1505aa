/* Ways of finding libibverbs. This program is not linked with it. */
#include <dlfcn.h>

#include "check.h"

static void expect_farwire(const char *name)
{
	void *library = CHECK(dlopen(name, RTLD_NOW));
	__typeof__(ibv_get_device_list) *list = CHECK(dlvsym(library, "ibv_get_device_list", "IBVERBS_1.1"));
	__typeof__(ibv_open_device) *open = CHECK(dlsym(library, "ibv_open_device"));

	CHECK(dlvsym(library, "ibv_reg_mr_iova2", "IBVERBS_1.8") && dlvsym(library, "ibv_query_ece", "IBVERBS_1.10"));
	CHECK(!strcmp(CHECK(open(CHECK(list(NULL))[0]))->device->name, "farwire0"));
}

CASE(dlopen_by_soname)
{
	expect_farwire("libibverbs.so.1");
}

CASE(dlopen_without_a_version)
{
	expect_farwire("libibverbs.so");
}

CASE(vendor_libraries_load_and_disown_the_device)
{
	struct ibv_device **(*list)(int *) = CHECK(dlsym(RTLD_DEFAULT, "ibv_get_device_list"));
	bool (*is_mlx5)(struct ibv_device *) = CHECK(dlsym(CHECK(dlopen("libmlx5.so.1", RTLD_NOW)), "mlx5dv_is_supported"));

	CHECK(dlopen("libefa.so.1", RTLD_NOW) && !is_mlx5(list(NULL)[0]));
}
