package main

import (
	"testing"

	"github.com/farwire/farwire/test/promises"
)

func TestCommandsAndFlagsAreKept(t *testing.T) {
	promises.Check(t, "farwire", promises.Commands(newRoot()))
}
