//go:build !noibv

package ibv

// mutexSize is that of glibc's pthread_mutex_t.
const mutexSize = 48
