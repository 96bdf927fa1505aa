package memory

import (
	"errors"
	"fmt"

	"github.com/farwire/farwire/internal/rdma"
)

// NewWindow adds an unbound memory window of type 1 or 2.
func (t *Table) NewWindow(domain Domain, windowType int) *Region {
	return t.add(&Region{domain: domain, windowType: windowType})
}

// Bind carries out a bind request posted on qp. region is nil only for an empty
// binding. On an error nothing changes.
func (t *Table) Bind(domain Domain, qp any, window, region *Region, b *rdma.Binding) error {
	t.exclude()
	defer t.readmit()
	switch {
	case t.regions[window.key>>8] != window || window.domain != domain:
		return errors.New("the window is closed or of another protection domain")
	case b.Key>>8 != window.key>>8:
		return errors.New("the new key may differ from the window's only in its low 8 bits")
	case b.Access&^(rdma.RemoteAccess|rdma.FlushAccess) != 0:
		return fmt.Errorf("access is %#x; a window takes only the remote rights, %#x", b.Access, rdma.RemoteAccess|rdma.FlushAccess)
	case window.windowType == 2 && window.open:
		return errors.New("a type 2 window must be invalidated before it is bound again")
	case window.windowType == 2 && b.Length == 0:
		return errors.New("a type 2 window cannot be bound to no bytes")
	case window.windowType == 1 && b.Length != 0 && b.Base != b.Addr:
		return errors.New("a type 1 window cannot be zero-based")
	}
	if b.Length == 0 {
		window.revoke()
		window.key = b.Key
		return nil
	}
	if region == nil || !region.open || region.domain != domain {
		return errors.New("the region is closed or of another protection domain")
	}
	need := rdma.WindowBind | b.Access&rdma.RemoteFlushPersistent
	if b.Access&(rdma.RemoteWrite|rdma.RemoteAtomic) != 0 {
		need |= rdma.LocalWrite
	}
	target, err := t.buffer(region, b.Addr, b.Length, need)
	if err != nil {
		return fmt.Errorf("the region needs WindowBind, LocalWrite if peers are to write, and room for the range: %w", err)
	}
	window.revoke()
	window.data, window.holes = region.data[target.offset:][:target.length], region.holes
	window.base, window.key, window.access, window.parent, window.open = b.Base, b.Key, b.Access, region, true
	window.access |= region.access & rdma.OnDemand
	window.parentOffset = target.offset
	region.windows++
	if window.windowType == 2 {
		window.boundQP = qp
	}
	return nil
}

// ErrNotInvalidatable refuses to invalidate a key.
var ErrNotInvalidatable = errors.New("only the key of a bound type 2 window, of this protection domain and QP, can be invalidated")

// Invalidate revokes a type 2 window. qp is the QP that a peer's request came
// through, or nil for a local request.
func (t *Table) Invalidate(domain Domain, qp any, key uint32) error {
	t.exclude()
	defer t.readmit()
	r := t.find(&t.lastRemote, domain, key)
	if r == nil || r.windowType != 2 || qp != nil && r.boundQP != qp {
		return ErrNotInvalidatable
	}
	r.revoke()
	return nil
}
