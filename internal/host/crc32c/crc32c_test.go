package crc32c

import (
	"bytes"
	"hash/crc32"
	"math/rand/v2"
	"testing"

	"github.com/farwire/farwire/test/testenv"
)

func TestAgreesWithTheStandardLibrary(t *testing.T) {
	random := rand.New(rand.NewPCG(testenv.Seed(t), 0))
	source := make([]byte, 1<<18)
	for i := range source {
		source[i] = byte(random.Uint32())
	}
	for size := 0; size < len(source)-64; size += 1 + size/2500*997 {
		data := source[random.IntN(64):][:size]
		to := make([]byte, size+2)
		want := crc32.Checksum(data, table)
		if summed, copied := Sum(data), Copy(Copy(0, to[1:], data[:size/3]), to[1+size/3:], data[size/3:]); summed != want || copied != want {
			t.Fatalf("%d bytes: Sum gives %#x and Copy %#x, not %#x", size, summed, copied, want)
		}
		if !bytes.Equal(to[1:size+1], data) || to[0] != 0 || to[size+1] != 0 {
			t.Fatalf("%d bytes were copied wrongly", size)
		}
	}
}

func Benchmark(b *testing.B) {
	from, to := bytes.Repeat([]byte{1}, 64<<10), make([]byte, 64<<10)
	for name, run := range map[string]func(){
		"Sum":      func() { Sum(from) },
		"Copy":     func() { Copy(0, to, from) },
		"standard": func() { crc32.Checksum(from, table) },
	} {
		b.Run(name, func(b *testing.B) {
			for b.SetBytes(int64(len(from))); b.Loop(); {
				run()
			}
		})
	}
}
