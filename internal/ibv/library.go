//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
)

// A function is the address of a C function.
type function uintptr

// lib is filled in by loadVerbs, and cm by loadCM.
var (
	lib struct {
		errnoLocation, forkInit, listDevices, freeDevices, open, close  function
		queryDevice, queryPort, queryGIDs, getEvent, ackEvent           function
		allocPD, deallocPD, register, deregister, createAH, destroyAH   function
		createChannel, destroyChannel, getCQEvent, ackCQEvents          function
		createCQ, resizeCQ, destroyCQ, createSRQ, modifySRQ, destroySRQ function
		createQP, modifyQP, queryQP, destroyQP                          function
	}
	cm struct {
		createChannel, destroyChannel, getEvent, ackEvent, createID, destroyID function
		setOption, bind, listen, resolveAddr, resolveRoute, initQPAttr         function
		connect, establish, accept, reject, disconnect                         function
	}
)

var loadVerbs = sync.OnceValue(func() error {
	err := load("libibverbs.so.1", "libibverbs1 and ibverbs-providers", map[string]*function{
		"__errno_location": &lib.errnoLocation, "ibv_fork_init": &lib.forkInit,
		"ibv_get_device_list": &lib.listDevices, "ibv_free_device_list": &lib.freeDevices,
		"ibv_open_device": &lib.open, "ibv_close_device": &lib.close,
		"ibv_query_device": &lib.queryDevice, "ibv_query_port": &lib.queryPort, "_ibv_query_gid_table": &lib.queryGIDs,
		"ibv_get_async_event": &lib.getEvent, "ibv_ack_async_event": &lib.ackEvent,
		"ibv_alloc_pd": &lib.allocPD, "ibv_dealloc_pd": &lib.deallocPD,
		"ibv_reg_mr_iova": &lib.register, "ibv_dereg_mr": &lib.deregister,
		"ibv_create_ah": &lib.createAH, "ibv_destroy_ah": &lib.destroyAH,
		"ibv_create_comp_channel": &lib.createChannel, "ibv_destroy_comp_channel": &lib.destroyChannel,
		"ibv_get_cq_event": &lib.getCQEvent, "ibv_ack_cq_events": &lib.ackCQEvents,
		"ibv_create_cq": &lib.createCQ, "ibv_resize_cq": &lib.resizeCQ, "ibv_destroy_cq": &lib.destroyCQ,
		"ibv_create_srq": &lib.createSRQ, "ibv_modify_srq": &lib.modifySRQ, "ibv_destroy_srq": &lib.destroySRQ,
		"ibv_create_qp": &lib.createQP, "ibv_modify_qp": &lib.modifyQP, "ibv_query_qp": &lib.queryQP,
		"ibv_destroy_qp": &lib.destroyQP,
	})
	if err == nil {
		// Before Linux 5.12, a fork could leave the NIC writing to the child's
		// copy of a page. This fails only if C code in the program has already
		// registered memory, and so made the choice for us.
		lib.forkInit.call()
	}
	return err
})

var loadCM = sync.OnceValue(func() error {
	return load("librdmacm.so.1", "librdmacm1", map[string]*function{
		"rdma_create_event_channel": &cm.createChannel, "rdma_destroy_event_channel": &cm.destroyChannel,
		"rdma_get_cm_event": &cm.getEvent, "rdma_ack_cm_event": &cm.ackEvent,
		"rdma_create_id": &cm.createID, "rdma_destroy_id": &cm.destroyID, "rdma_set_option": &cm.setOption,
		"rdma_bind_addr": &cm.bind, "rdma_listen": &cm.listen,
		"rdma_resolve_addr": &cm.resolveAddr, "rdma_resolve_route": &cm.resolveRoute,
		"rdma_init_qp_attr": &cm.initQPAttr, "rdma_connect": &cm.connect, "rdma_establish": &cm.establish,
		"rdma_accept": &cm.accept, "rdma_reject": &cm.reject, "rdma_disconnect": &cm.disconnect,
	})
})

func load(library, packages string, symbols map[string]*function) error {
	loaded, err := purego.Dlopen(library, purego.RTLD_NOW)
	if err != nil {
		return rdma.Errorf(errors.ErrUnsupported, "%w; install rdma-core (on Debian and Ubuntu, %s)", err, packages)
	}
	for name, f := range symbols {
		address, err := purego.Dlsym(loaded, name)
		if err != nil {
			return rdma.Errorf(errors.ErrUnsupported, "%s has no %s; install rdma-core 32 or later", library, name)
		}
		*f = function(address)
	}
	return nil
}

// call calls f. As with system calls, a pointer must be converted to uintptr
// within the list of arguments.
//
//go:uintptrescapes
func (f function) call(args ...uintptr) uintptr {
	result, _, _ := purego.SyscallN(uintptr(f), args...)
	return result
}

// callErrno also returns errno, which belongs to the thread.
func (f function) callErrno(args []uintptr) (uintptr, syscall.Errno) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	errno := pointer[int32](lib.errnoLocation.call())
	*errno = int32(unix.EINVAL) // for drivers that fail without setting it
	result := f.call(args...)
	return result, syscall.Errno(*errno)
}

// do calls a function that returns zero, or else an errno, or else -1 and sets errno.
//
//go:uintptrescapes
func (f function) do(args ...uintptr) error {
	result, errno := f.callErrno(args)
	if int32(result) == -1 {
		return errno
	}
	return errnoOf(result)
}

// errnoOf reads an int that is zero or an errno. Some drivers negate it.
func errnoOf(result uintptr) error {
	if code := int32(result); code != 0 {
		return syscall.Errno(max(code, -code))
	}
	return nil
}

// create calls a function that returns a new object, or else NULL and sets errno.
//
//go:uintptrescapes
func (f function) create(args ...uintptr) (handle, error) {
	result, errno := f.callErrno(args)
	if result == 0 {
		return 0, errno
	}
	return result, nil
}

// pointer views the C object at an address.
func pointer[T any](address handle) *T { return *(**T)(unsafe.Pointer(&address)) }

// addressOf is for C objects, and for Go objects that are known to be on the heap.
func addressOf[T any](p *T) handle { return uintptr(unsafe.Pointer(p)) }

func flag(set bool) uint8 {
	if set {
		return 1
	}
	return 0
}

// A watcher reads a C library's descriptor through Go's network poller, so that
// waiting for it takes no thread.
type watcher struct {
	file *os.File
	done chan struct{}
}

// watch calls read until it returns false, whenever fd becomes readable.
func watch(fd int32, read func() bool) (*watcher, error) {
	// The library keeps its own descriptor, and closes it.
	own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("watching for events: %w", err)
	}
	err = unix.SetNonblock(own, true)
	w := &watcher{file: os.NewFile(uintptr(own), "rdma events"), done: make(chan struct{})}
	raw, rawErr := w.file.SyscallConn()
	if err = errors.Join(err, rawErr); err != nil {
		w.file.Close()
		return nil, fmt.Errorf("watching for events: %w", err)
	}
	go func() {
		defer close(w.done)
		_ = raw.Read(func(uintptr) bool { // ends when the file is closed
			for read() {
			}
			return false
		})
	}()
	return w, nil
}

func (w *watcher) stop() {
	if w != nil {
		w.file.Close()
		<-w.done
	}
}
