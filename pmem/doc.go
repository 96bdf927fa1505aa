// Package pmem is durable remote memory: a file on one or several servers that a
// client writes directly, and makes durable in one round trip.
//
// [Listen] serves a file, on persistent memory or on any disk. [Dial] returns a
// [Pool], whose writes are durable once [Pool.Persist] or [Pool.WriteDurable] has
// returned. [OpenLog] keeps an append-only log in a pool.
//
// Every method is safe for concurrent use, and concurrent calls share round trips
// and syncs. docs/guides/pmem.md gives the guarantees and limits.
package pmem
