package units

import (
	"encoding"
	"fmt"
	"reflect"
	"testing"
)

type quantityValue interface {
	encoding.TextUnmarshaler
	fmt.Stringer
}

func TestReading(t *testing.T) {
	for text, want := range map[string]quantityValue{
		"100Gbps": new(100 * Gbps), "20Mb/s": new(20 * Mbps), "400 G": new(400 * Gbps), "0.001ms": new(Microsecond), "2µs": new(2 * Microsecond),
		"400kB": new(400 * KB), "1.5KiB": new(Size(1536)), "0": new(Size(0)), "80km": new(80_000 * Metre),
	} {
		got := reflect.New(reflect.TypeOf(want).Elem()).Interface().(quantityValue)
		if err := got.UnmarshalText([]byte(text)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s is %v, %v; want %v", text, got, err, want)
		}
	}
	for text, into := range map[string]quantityValue{
		"100": new(Rate), "100GBps": new(Rate), "1Mb": new(Size), "-1KB": new(Size), "1,5KB": new(Size), "1e30s": new(Time), "5ms": new(Length),
	} {
		if into.UnmarshalText([]byte(text)) == nil {
			t.Errorf("%s was read as %v", text, into)
		}
	}
}

func FuzzQuantity(f *testing.F) {
	for _, text := range []string{"1.5ms", "100Gbps", "32MiB", "8e1km"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for _, q := range []quantityValue{new(Time), new(Rate), new(Size), new(Length)} {
			if q.UnmarshalText([]byte(text)) != nil {
				continue
			}
			if printed := q.String(); q.UnmarshalText([]byte(printed)) != nil || q.String() != printed {
				t.Errorf("%q is printed as %s, and then as %s", text, printed, q)
			}
		}
	})
}
