// Package shm is the software device's carrier between processes of one Linux host.
//
// Two devices that talk share one link: a socket, which carries descriptors and
// wake-ups and reports death, and a lane of shared memory each way. A lane is a
// ring of calls. Its producer writes a frame; its consumer carries the frame out
// or refuses it, answers in the same slot, and moves on. A consumer therefore
// never waits, and no QP can hold up another.
//
// One-sided operations start as frames too. If the region can be mapped safely,
// the answer includes a permit, and from then on the requester copies by itself
// (direct.go).
//
// A peer can change shared memory at any moment. Each value is read from it once,
// and checked before use. Payloads are only ever copied.
//
// One lock guards the carrier. Whoever polls does the device's work; when nobody
// does, each link's goroutine takes over (drive.go). Methods that do not belong
// to an interface of package device, or start a goroutine's life, need the lock.
package shm
