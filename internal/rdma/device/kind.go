package device

import (
	"cmp"
	"slices"
	"strings"

	"github.com/farwire/farwire/internal/rdma"
)

// Default is the device that an empty name stands for.
const Default = "roce:"

// Traits is verbs.Traits, which describes each field.
type Traits struct {
	Hardware, SameHost, UDP bool
	Extended                bool
	MapsRegions             bool
	Type2Windows, Durable   bool
	NeedsManager            bool
	ReadNeedsRemoteWrite    bool
}

// Kind is a back end: all the devices whose names start with one scheme.
type Kind struct {
	Scheme string
	// Traits are those that every device of the kind has. An open one may report more.
	Traits
	Open func(Config) (Device, error)
	List func() []Info
}

var kinds []Kind

// Register adds a kind. Call it only from an init function.
func Register(kind Kind) {
	kinds = append(kinds, kind)
	slices.SortStableFunc(kinds, func(a, b Kind) int { return a.rank() - b.rank() })
}

func (k Kind) rank() int {
	switch {
	case k.Hardware:
		return 2
	case k.SameHost:
		return 1
	}
	return 0
}

// Kinds returns every kind, starting with those that work on any machine and network.
func Kinds() []Kind { return slices.Clone(kinds) }

// Name is a device's name, taken apart: "SCHEME:PLACE?OPTIONS" or "SCHEME://PLACE?OPTIONS".
type Name struct {
	Kind
	Place   string // an address or a NIC; empty if the name leaves that open
	Options string
}

// ParseName finds the kind of device that a name stands for. It opens nothing.
func ParseName(text string) (Name, error) {
	base, options, _ := strings.Cut(cmp.Or(text, Default), "?")
	scheme, place, _ := strings.Cut(base, ":")
	var known []string
	for _, kind := range kinds {
		if kind.Scheme == scheme {
			return Name{kind, strings.TrimSuffix(strings.TrimPrefix(place, "//"), "/"), options}, nil
		}
		known = append(known, kind.Scheme)
	}
	slices.Sort(known)
	return Name{}, rdma.Errorf(rdma.ErrInvalid, "unknown device %.200q; a name starts with one of %s:", text, strings.Join(known, ":, "))
}

// String returns the name in the form that ParseName takes.
func (n Name) String() string {
	text := n.Scheme + ":"
	if n.UDP && n.Place != "" {
		text += "//"
	}
	return strings.TrimSuffix(text+n.Place+"?"+n.Options, "?")
}
