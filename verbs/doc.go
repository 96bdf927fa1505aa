// Package verbs does RDMA: it moves data between the memory of two programs,
// without the remote program taking part.
//
// The default device speaks RoCEv2 over an ordinary UDP socket. It needs no RDMA
// NIC, kernel module or privilege.
//
// A program opens a [Device], makes a protection domain ([PD]), registers memory
// in it ([MR]), and connects a queue pair ([QP]) with [QP.Dial], [Request.Accept]
// or [QP.Connect]. It then posts work requests, and collects a [Completion] for
// each from a completion queue ([CQ]).
//
// Memory named by a request belongs to the device until the request completes.
// Every method is safe for concurrent use. Every Close may be repeated, and
// [Device.Close] closes all that was made from the device.
//
// When a peer's process ends, in whatever way, the QPs connected to it fail within
// a second. A peer that is only stopped, as in a debugger, is waited for: see
// [QPAttr]. This needs a software device at both ends.
package verbs
