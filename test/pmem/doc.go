// Package pmem tests durable memory on real file systems that fill up, fail and lose power.
package pmem
