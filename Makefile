# make build     the commands in dist/bin, and the libraries of "farwire run" in dist/lib/farwire
# make install   the same under PREFIX
# make dist      a tarball and a Debian package in dist
# make test, make lint, make bench, make clean

GO ?= go
OBJCOPY ?= objcopy
GOLANGCI_LINT ?= golangci-lint
PREFIX ?= /usr/local
OUT ?= dist
COMMANDS ?= ./cmd/...
CFLAGS ?= -O2 -g

LIB := $(OUT)/lib/farwire
OBJ := $(OUT)/obj
LIBRARIES := $(addprefix $(LIB)/,libibverbs.so.1 libibverbs.so libfarwire-core.so libfarwire-sockets.so)
ARCH = $(shell $(GO) env GOARCH)
# The shim defines functions that fortified or large-file headers would rename.
DROPIN_CFLAGS = $(CPPFLAGS) $(CFLAGS) -std=gnu11 -fPIC -shared -pthread -D_GNU_SOURCE -U_FORTIFY_SOURCE \
	-U_FILE_OFFSET_BITS -U_TIME_BITS -Wall -Wextra -Wno-unused-parameter -Wl,-z,nodelete $(LDFLAGS)

.PHONY: build commands libraries requirements install dist test lint clean FORCE
.DELETE_ON_ERROR:

build: commands libraries

commands:
	CGO_ENABLED=0 $(GO) build -o $(OUT)/bin/ $(COMMANDS)

libraries: $(LIBRARIES)

requirements:
	@GO='$(GO)' CC='$(CC)' OBJCOPY='$(OBJCOPY)' packaging/requirements
	@mkdir -p $(LIB) $(OBJ)

$(OBJ)/versions.map: dropin/shim/versions.map | requirements
	{ cat $<; seq -f 'IBVERBS_PRIVATE_%g {};' 17 99; } >$@

$(LIB)/libibverbs.so.1: $(wildcard dropin/shim/*.[ch]) dropin/core/calls.h $(OBJ)/versions.map
	$(CC) $(DROPIN_CFLAGS) -o $@ $(filter %.c,$^) -Wl,-soname,libibverbs.so.1 \
		-Wl,--version-script,$(OBJ)/versions.map -Wl,-Bsymbolic-functions -ldl

# An empty library, for programs that dlopen the name without a version.
$(LIB)/libibverbs.so: $(LIB)/libibverbs.so.1
	$(CC) $(DROPIN_CFLAGS) -o $@ -x c /dev/null -x none -Wl,-soname,libibverbs.so -Wl,--no-as-needed $<

$(LIB)/libfarwire-sockets.so: dropin/sockets.c | requirements
	$(CC) $(DROPIN_CFLAGS) -o $@ $< -ldl

# The go command knows whether this is out of date, and touches it only if so.
$(OBJ)/core.a: FORCE | requirements
	CGO_ENABLED=1 CC='$(CC)' $(GO) build -tags dropin,netgo,noibv -buildmode c-archive -buildvcs=false -o $@ ./dropin/core

# dropin/start.c says why the runtime's constructor is taken out.
$(LIB)/libfarwire-core.so: $(OBJ)/core.a dropin/start.c dropin/start.map
	$(OBJCOPY) --remove-section .init_array --remove-relocations .init_array \
		--redefine-sym _rt0_$(ARCH)_linux_lib=farwire_go_start --globalize-symbol farwire_go_start \
		--redefine-sym runtime.sigtable=farwire_go_sigtable --globalize-symbol farwire_go_sigtable \
		$< $(OBJ)/core-started-by-us.a
	$(CC) $(DROPIN_CFLAGS) -o $@ dropin/start.c $(OBJ)/core-started-by-us.a \
		-Wl,--version-script,dropin/start.map -Wl,--wrap=pthread_create -Wl,-z,defs -Wl,--strip-debug

# Under sudo this builds nothing: root seldom has go on its PATH, and would leave its files in the clone.
install: $(if $(SUDO_USER),,build)
	@test -f $(LIB)/libfarwire-core.so -a -f $(OUT)/bin/farwire || { echo 'Run "make build" first, without sudo.' >&2; exit 1; }
	install -d '$(DESTDIR)$(PREFIX)/bin' '$(DESTDIR)$(PREFIX)/lib/farwire'
	install -m 755 $(OUT)/bin/* '$(DESTDIR)$(PREFIX)/bin'
	install -m 644 $(LIBRARIES) '$(DESTDIR)$(PREFIX)/lib/farwire'

dist: build
	GO='$(GO)' packaging/dist $(OUT)

test:
	$(GO) test ./...

lint: requirements
	$(GO) vet -tags dropin ./...
	$(GOLANGCI_LINT) run --build-tags dropin ./...
	$(CC) $(DROPIN_CFLAGS) -Werror -fsyntax-only dropin/*.c dropin/shim/*.c

clean:
	rm -rf dist

-include bench/bench.mk

# Without the libraries, the benchmark skips the rows that need them.
.PHONY: libraries-if-possible
bench-build: libraries-if-possible
libraries-if-possible:
	-$(MAKE) libraries
