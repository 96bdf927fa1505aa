package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/tool/cli"
	"github.com/farwire/farwire/pmem"
)

const (
	pmemPiece = 4 << 20
	// More input than this, of unknown length, is held in a file.
	pmemHeldInMemory = 16 << 20
)

func (f *pmemFlags) newWriteCommand() *cobra.Command {
	var offset cli.Size
	var exclusive bool
	access := func() pmem.Access {
		if exclusive {
			return pmem.Exclusive
		}
		return pmem.Shared
	}
	cmd := f.newClientCommand(access, func(cmd *cobra.Command, pool *pmem.Pool) error {
		if err := checkInPool(pool, int64(offset), 0); err != nil {
			return err
		}
		in, length, err := awaitInput(cmd.Context(), cmd.InOrStdin(), pool.Size()-int64(offset))
		if err != nil {
			return err
		}
		defer in.Close()
		if length > pool.Size()-int64(offset) {
			return cli.Usagef("the input is longer than the %d bytes from offset %d to the end of the pool; nothing was written", pool.Size()-int64(offset), offset)
		}
		if err := copyExactly(cmd, io.NewOffsetWriter(pool, int64(offset)), in, length); err != nil {
			return err
		}
		return pool.Persist(int64(offset), length)
	})
	cmd.Use, cmd.Short = "write HOST:PORT... --offset N", "Write standard input to a pool, durably"
	cmd.Long = `Write copies standard input to the pool. At exit status 0 it is durable on every
server that is present. Input that does not fit is refused, and nothing is written;
to know that, a long pipe is first copied to a temporary file.`
	cmd.Flags().Var(&offset, "offset", "where in the pool to start")
	cmd.Flags().BoolVar(&exclusive, "exclusive", false, "recall the leases of other writers, as naming several servers always does")
	return cmd
}

func (f *pmemFlags) newReadCommand() *cobra.Command {
	var offset, length cli.Size
	cmd := f.newClientCommand(readOnly, func(cmd *cobra.Command, pool *pmem.Pool) error {
		from, n := int64(offset), int64(length)
		if !cmd.Flags().Changed("length") {
			n = max(pool.Size()-from, 0)
		}
		if err := checkInPool(pool, from, n); err != nil {
			return err
		}
		return copyExactly(cmd, cmd.OutOrStdout(), io.NewSectionReader(pool, from, n), n)
	})
	cmd.Use, cmd.Short = "read HOST:PORT... --offset N --length N", "Copy part of a pool to standard output"
	cmd.Flags().Var(&offset, "offset", "where in the pool to start")
	cmd.Flags().Var(&length, "length", "how much to read (default: to the end)")
	return cmd
}

func checkInPool(pool *pmem.Pool, offset, length int64) error {
	if length > pool.Size()-offset {
		return cli.Usagef("%d bytes at offset %d are outside the pool, which has %d bytes", length, offset, pool.Size())
	}
	return nil
}

func copyExactly(cmd *cobra.Command, to io.Writer, from io.Reader, length int64) error {
	sharesTerminal := cli.IsTerminal(to)
	to = struct{ io.Writer }{to} // a file's ReadFrom would take small pieces
	if length > pmemPiece && !sharesTerminal {
		bar := cli.Progress(cmd.ErrOrStderr(), "", length)
		defer bar.Finish() //nolint:errcheck // a copy does not fail with its display
		to = io.MultiWriter(to, bar)
	}
	n, err := io.CopyBuffer(to, io.LimitReader(from, length), make([]byte, min(length+1, pmemPiece)))
	if err == nil && n < length {
		return fmt.Errorf("the input ended after %d of its %d bytes", n, length)
	}
	return err
}

// awaitInput is measureInput, but gives way to an interrupt.
func awaitInput(ctx context.Context, in io.Reader, room int64) (io.ReadCloser, int64, error) {
	var held io.ReadCloser
	var length int64
	measured := make(chan error, 1)
	go func() {
		var err error
		held, length, err = measureInput(in, room)
		measured <- err
	}()
	select {
	case err := <-measured:
		return held, length, err
	case <-ctx.Done():
		return nil, 0, ctx.Err()
	}
}

// measureInput returns the input and its length, or else some length above room.
func measureInput(in io.Reader, room int64) (io.ReadCloser, int64, error) {
	start, err := io.ReadAll(io.LimitReader(in, min(room, pmemHeldInMemory)+1))
	length := int64(len(start))
	if err != nil || length > room || length <= pmemHeldInMemory {
		return io.NopCloser(bytes.NewReader(start)), length, err
	}
	whole := io.MultiReader(bytes.NewReader(start), in)
	if file, isFile := in.(*os.File); isFile {
		at, seekErr := file.Seek(0, io.SeekCurrent)
		if info, err := file.Stat(); cmp.Or(seekErr, err) == nil && info.Mode().IsRegular() && info.Size() >= at {
			return io.NopCloser(whole), length + info.Size() - at, nil
		}
	}
	spool, err := newSpool()
	if err == nil {
		if length, err = io.Copy(spool, io.LimitReader(whole, room+1)); err == nil {
			_, err = spool.Seek(0, io.SeekStart)
		}
		if err == nil {
			return spool, length, nil
		}
		_ = spool.Close()
	}
	return nil, 0, fmt.Errorf("holding the input: %w; redirect it from a file, or set TMPDIR", err)
}

// spoolFile is a temporary file that goes when it is closed.
type spoolFile struct{ *os.File }

func newSpool() (spoolFile, error) {
	file, err := os.CreateTemp("", "farwire-pmem")
	if err == nil {
		_ = os.Remove(file.Name()) // where that works, not even a crash leaves it behind
	}
	return spoolFile{file}, err
}

func (s spoolFile) Close() error {
	defer os.Remove(s.Name())
	return s.File.Close()
}
