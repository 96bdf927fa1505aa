package cli

import (
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"strings"
)

// Size is a count of bytes, and a flag value: flags.Var(&size, ...).
type Size int64

const sizePrefixes = "KMGTP"

var sizePattern = regexp.MustCompile(`^([0-9]+(?:\.[0-9]+)?) ?(?:([KMGTP])(IB?|B)?|B)?$`)

// ParseSize reads sizes such as 4096, 4k, 4KiB and 1.5MiB. A bare prefix is a
// power of 1024; only kB, MB and so on are powers of 1000.
func ParseSize(text string) (Size, error) {
	parts := sizePattern.FindStringSubmatch(strings.ToUpper(text))
	if parts == nil {
		return 0, errors.New("want a size such as 4096, 4k, 4KiB or 1MiB")
	}
	size, ok := new(big.Rat).SetString(parts[1])
	if ok && parts[2] != "" {
		base := big.NewRat(1024, 1)
		if parts[3] == "B" {
			base = big.NewRat(1000, 1)
		}
		for range 1 + strings.Index(sizePrefixes, parts[2]) {
			size.Mul(size, base)
		}
	}
	switch {
	case !ok || !size.IsInt():
		return 0, errors.New("want a whole number of bytes")
	case !size.Num().IsInt64():
		return 0, errors.New("want a size below 8192PiB")
	}
	return Size(size.Num().Int64()), nil
}

// Set implements pflag.Value.
func (s *Size) Set(text string) error {
	size, err := ParseSize(text)
	if err == nil {
		*s = size
	}
	return err
}

// Type implements pflag.Value.
func (s *Size) Type() string { return "size" }

// String returns the size exactly, in a form that ParseSize reads.
func (s Size) String() string {
	n, unit := int64(s), ""
	for _, prefix := range sizePrefixes {
		if n == 0 || n%1024 != 0 {
			break
		}
		n, unit = n/1024, string(prefix)+"iB"
	}
	return fmt.Sprintf("%d%s", n, unit)
}
