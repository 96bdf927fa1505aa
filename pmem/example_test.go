//go:build linux

package pmem_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/farwire/farwire/pmem"
)

// serve stands in for "farwire pmem serve FILE --size 1MiB --listen HOST:PORT".
func serve() (address string, stop func()) {
	dir, err := os.MkdirTemp("", "pmem")
	if err != nil {
		log.Fatal(err)
	}
	server, err := pmem.Listen("127.0.0.1:0", filepath.Join(dir, "pool"), 1<<20)
	if err != nil {
		log.Fatal(err)
	}
	return server.Addr(), func() {
		server.Close()
		os.RemoveAll(dir)
	}
}

func Example() {
	address, stop := serve()
	defer stop()

	pool, err := pmem.Dial(context.Background(), address)
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()
	if err := pool.WriteDurable([]byte("hello"), 4096); err != nil {
		log.Fatal(err)
	}
	back := make([]byte, 5)
	if _, err := pool.ReadAt(back, 4096); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s, persisted by %s\n", back, pool.Mirrors()[0].Method)
	// Output: hello, persisted by flush
}

func ExampleConfig_Dial_mirrors() {
	a, stopA := serve()
	defer stopA()
	b, stopB := serve()
	defer stopB()
	c, stopC := serve()

	pool, err := pmem.Config{MinMirrors: 2}.Dial(context.Background(), a, b, c)
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()
	stopC()
	fmt.Println("write:", pool.WriteDurable([]byte("on two of three"), 0))
	for _, mirror := range pool.Mirrors() {
		fmt.Println("present:", mirror.Err == nil)
	}
	// Output:
	// write: <nil>
	// present: true
	// present: true
	// present: false
}

func ExampleLog() {
	address, stop := serve()
	defer stop()

	pool, err := pmem.Config{Access: pmem.Exclusive}.Dial(context.Background(), address)
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()
	journal, err := pmem.OpenLog(pool)
	if err != nil {
		log.Fatal(err)
	}
	for _, entry := range []string{"debit 10", "credit 10"} {
		if _, err := journal.Append([]byte(entry)); err != nil {
			log.Fatal(err)
		}
	}
	head, _, err := journal.Bounds()
	if err != nil {
		log.Fatal(err)
	}
	for record, err := range journal.Records(head) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Printf("%d: %s\n", record.Position, record.Data)
	}
	// Output:
	// 0: debit 10
	// 16: credit 10
}
