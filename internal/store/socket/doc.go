// Package socket reads and writes a connection without waking other threads.
package socket
