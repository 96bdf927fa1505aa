package main

import (
	"testing"

	"github.com/farwire/farwire/test/promises"
)

func TestCommandsAndFlagsAreKept(t *testing.T) {
	promises.Check(t, "farstore", promises.Commands(newRoot()))
}
