//go:build !linux

package main

import "errors"

func becomeProgram(string, []string) error { return errors.ErrUnsupported }
