//go:build dropin

package main

// #include "calls.h"
import "C"

import (
	"maps"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// objects maps the address of each libibverbs structure to what stands behind
// it. A pointer that is null, stale or inherited over a fork is simply not found.
var objects sync.Map

// resource is an object that belongs to a context.
type resource interface {
	// release frees it, unless something still uses it.
	release() error
	header() *object
}

// object is the part that all resources share.
type object struct {
	context  *deviceContext
	address  unsafe.Pointer
	queued   int // its events that the program has yet to get
	reported C.struct_fw_reported
}

func (o *object) header() *object { return o }

func find[T, Struct any](field string, pointer *Struct) (*T, error) {
	value, _ := objects.Load(unsafe.Pointer(pointer))
	if found, ok := value.(*T); ok {
		return found, nil
	}
	return nil, invalid("%s is %p, which this process has not made or has destroyed", field, pointer)
}

// deviceContext is an ibv_context.
type deviceContext struct {
	resources map[resource]struct{}
	events    eventQueue[asyncEvent]
	port      object // stands for the port in events
}

var contexts = map[*deviceContext]struct{}{}

// contextAt makes the context on first sight, so that one inherited over a fork still works.
func contextAt(c *C.struct_ibv_context) *deviceContext {
	if found, err := find[deviceContext]("context", c); err == nil {
		return found
	}
	made := &deviceContext{resources: map[resource]struct{}{}, events: eventQueue[asyncEvent]{fd: int(c.async_fd)}}
	made.port.context, contexts[made] = made, struct{}{}
	objects.Store(unsafe.Pointer(c), made)
	return made
}

func adopt[Struct any](c *deviceContext, pointer *Struct, r resource) {
	o := r.header()
	o.context, o.address = c, unsafe.Pointer(pointer)
	c.resources[r] = struct{}{}
	objects.Store(o.address, r)
}

func (c *deviceContext) destroy(r resource) error {
	if err := r.release(); err != nil {
		return err
	}
	o := r.header()
	if o.queued > 0 {
		c.events.discard(func(e asyncEvent) bool { return e.about == o })
	}
	delete(c.resources, r)
	objects.Delete(o.address)
	return nil
}

// destroy ends the resource at an address. If there is none it was inherited
// over a fork, and the shim has only its own memory to free.
func destroy[Struct any](call string, pointer *Struct, reported *C.struct_fw_reported) C.int {
	mu.Lock()
	defer mu.Unlock()
	if pointer == nil {
		return report(call, invalid("the object is null"))
	}
	value, _ := objects.Load(unsafe.Pointer(pointer))
	r, ok := value.(resource)
	if !ok {
		return 0
	}
	err := r.header().context.destroy(r)
	if err == nil && reported != nil {
		*reported = r.header().reported
	}
	return report(call, err)
}

//export fw_open_device
func fw_open_device(c *C.struct_ibv_context) C.int {
	return control("ibv_open_device", func() error {
		contextAt(c)
		return nil
	})
}

// fw_close_device destroys what the program left behind, as the kernel does, so
// that no peer can reach memory that is about to be freed.
//
//export fw_close_device
func fw_close_device(c *C.struct_ibv_context) C.int {
	mu.Lock()
	defer mu.Unlock()
	closing := contextAt(c)
	// Each pass frees at least the objects that nothing else uses.
	for len(closing.resources) > 0 {
		left := slices.Collect(maps.Keys(closing.resources))
		for _, r := range left {
			_ = closing.destroy(r) // busy until a later pass
		}
		if len(closing.resources) == len(left) {
			return report("ibv_close_device", refuse(unix.EBUSY, "%d objects are in use by another context", len(left)))
		}
	}
	delete(contexts, closing)
	objects.Delete(unsafe.Pointer(c))
	return 0
}
