package recovery

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/node"
	"github.com/farwire/farwire/internal/store/slot"
)

const (
	callTimeout = 5 * time.Second
	// maxTestimony is more than etcd itself can hold.
	maxTestimony = 8 << 30
)

// Nodes asks the nodes that have told etcd that they wait for a recovery.
func Nodes(network call.Network) Source {
	return func(ctx context.Context, etcd meta.Remains, heard map[slot.DiskID]bool) (found []node.Testimony, failure error) {
		var mu sync.Mutex
		var all sync.WaitGroup
		for id, d := range etcd.Stranded {
			if heard[id] {
				continue
			}
			all.Go(func() {
				t, err := ask(ctx, network, d)
				mu.Lock()
				defer mu.Unlock()
				if err != nil {
					failure = errors.Join(failure, fmt.Errorf("node %s: %w", d.Name, err))
				} else {
					found = append(found, t)
				}
			})
		}
		all.Wait()
		return found, failure
	}
}

func ask(ctx context.Context, network call.Network, d meta.Disk) (t node.Testimony, err error) {
	client := network.Client(d.Front)
	defer client.Close()
	buffer := network.Get(call.MaxBulk)
	defer network.Put(buffer)
	var text []byte
	for more := true; more; {
		cmd := command.Command{Op: command.Testify, Disk: d.ID, At: slot.Place(len(text))}
		c := call.Call{Command: cmd.Encode(nil), Reply: make([]byte, 0, call.MaxCommand), In: buffer}
		request, cancel := context.WithTimeout(ctx, callTimeout)
		err := client.Do(request, &c)
		if cancel(); err != nil {
			return t, err
		}
		reply, err := command.DecodeReply(c.Reply)
		switch {
		case err != nil:
			return t, err
		case reply.Status != command.Done:
			return t, errors.New(string(reply.Body))
		case int64(len(text)) > maxTestimony:
			return t, errors.New("its testimony has no end")
		}
		text, more = append(text, c.In...), len(c.In) == len(buffer)
	}
	return node.DecodeTestimony(text, d.ID)
}

// Directories gives what has been read from the directories of stopped nodes.
func Directories(testimonies []node.Testimony) Source {
	return func(_ context.Context, _ meta.Remains, heard map[slot.DiskID]bool) ([]node.Testimony, error) {
		if len(heard) > 0 {
			return nil, nil
		}
		return testimonies, nil
	}
}
