package stream

import (
	"io"

	"github.com/farwire/farwire/stream/internal/slab"
)

// idleBuffer is what ReadFrom holds while its source has little to give, so that
// thousands of idle copies cost little.
const idleBuffer = 4 << 10

// ReadFrom writes all of r to the stream, through a buffer that grows with the
// traffic. [io.Copy] uses it.
func (c *Conn) ReadFrom(r io.Reader) (total int64, err error) {
	for size := idleBuffer; ; {
		block := pool.Get(size)
		n, readErr := r.Read(block.Bytes[:size:size])
		if n > 0 {
			n, err = c.Write(block.Bytes[:n])
		}
		block.Release()
		total += int64(n)
		switch {
		case err != nil || readErr == io.EOF:
			return total, err
		case readErr != nil:
			return total, readErr
		case n == size:
			size = min(4*size, slab.MaxBlock)
		case n < idleBuffer:
			size = idleBuffer
		}
	}
}

// WriteTo writes the stream to w until [io.EOF]. It holds no buffer while it
// waits. [io.Copy] uses it.
func (c *Conn) WriteTo(w io.Writer) (total int64, err error) {
	for {
		block, size, err := c.readBlock()
		if err == io.EOF { //nolint:errorlint // io.Reader promises io.EOF itself
			return total, nil
		} else if err != nil {
			return total, err
		}
		n, err := w.Write(block.Bytes[:size:size])
		block.Release()
		if total += int64(n); err != nil {
			return total, err
		} else if n < size {
			return total, io.ErrShortWrite
		}
	}
}

func (c *Conn) readBlock() (*slab.Block, int, error) {
	c.mu.Lock()
	defer c.leave()
	if err := c.awaitData(); err != nil {
		return nil, 0, c.opError("read", err)
	}
	block := pool.Get(min(c.session.Buffered(), slab.MaxBlock))
	return block, c.take(block.Bytes), nil
}
