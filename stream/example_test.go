package stream_test

import (
	"context"
	"fmt"
	"io"
	"log"

	"github.com/farwire/farwire/stream"
)

func Example() {
	listener, err := stream.Listen("127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer listener.Close()

	go func() {
		conn, err := stream.Dial(context.Background(), listener.Addr().String())
		if err != nil {
			log.Fatal(err)
		}
		fmt.Fprint(conn, "hello")
		// Close says whether the peer has it all.
		if err := conn.Close(); err != nil {
			log.Print(err)
		}
	}()

	conn, err := listener.Accept()
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	text, err := io.ReadAll(conn) // a cut gives ErrCut, never a short text alone
	fmt.Println(string(text), err)
	// Output: hello <nil>
}
