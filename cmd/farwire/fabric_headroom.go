package main

import (
	"cmp"
	"encoding"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/fabric/headroom"
	"github.com/farwire/farwire/internal/fabric/output"
	"github.com/farwire/farwire/internal/fabric/sonic"
	"github.com/farwire/farwire/internal/fabric/units"
	"github.com/farwire/farwire/internal/tool/cli"
	"github.com/farwire/farwire/internal/tool/report"
)

// quantityFlag is a flag with a unit. Sizes are read as in every other command.
type quantityFlag struct {
	value interface {
		encoding.TextUnmarshaler
		fmt.Stringer
	}
}

func (q quantityFlag) String() string { return q.value.String() }
func (q quantityFlag) Type() string   { return "quantity" }

func (q quantityFlag) Set(text string) error {
	if size, ok := q.value.(*units.Size); ok {
		parsed, err := cli.ParseSize(text)
		*size = units.Size(parsed)
		return err
	}
	return q.value.UnmarshalText([]byte(text))
}

type headroomRequest struct {
	port           headroom.Port
	chip           headroom.Chip
	classes, ports int
	payload        units.Size
	lookup         string
}

type headroomMethod struct {
	Name      string     `json:"-"`
	Xoff      units.Size `json:"xoff"`
	Xon       units.Size `json:"xon"`
	Size      units.Size `json:"size"`
	PerPort   units.Size `json:"per_port"`
	PerSwitch units.Size `json:"per_switch"`
}

func newFabricHeadroomCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "headroom",
		Short: "Work out the buffer that PFC needs, and what headers cost",
		Long: `Headroom gives the bytes that a lossless class needs for what still arrives after a
pause: by the plain formula, bandwidth times round trip plus a frame, and by
SONiC's formula for Mellanox switches. It also shows what headers cost.`,
		Example: `  farwire fabric headroom --speed 100Gbps --cable 300m
  farwire fabric headroom --speed 800Gbps --cable 400km --classes 8 --payload 8`,
		Args: cobra.NoArgs,
	}
	r := headroomRequest{port: headroom.Port{Speed: 100 * units.Gbps, Cable: 5 * units.Metre, MTU: 9100}, chip: headroom.Chip{Cell: 96, TrafficMTU: 1024}}
	flags := cmd.Flags()
	flags.Var(quantityFlag{&r.port.Speed}, "speed", "`rate` of a port")
	flags.Var(quantityFlag{&r.port.Cable}, "cable", "`length` of its cable")
	flags.Var(quantityFlag{&r.port.MTU}, "mtu", "`size` of its largest frame")
	flags.IntVar(&r.classes, "classes", 2, "`number` of lossless classes")
	flags.IntVar(&r.ports, "ports", 32, "`number` of ports")
	flags.Var(quantityFlag{&r.chip.Cell}, "cell", "`size` of the switch's buffer cells")
	flags.Var(quantityFlag{&r.chip.TrafficMTU}, "roce-mtu", "`size` of the lossless traffic's packets")
	flags.Float64Var(&r.chip.SmallPackets, "small-packets", 100, "`percent` of packets that are small")
	flags.Var(quantityFlag{&r.chip.Gearbox}, "gearbox", "`delay` of a gearbox")
	flags.BoolVar(&r.chip.SharedPool, "shared-pool", false, "xoff comes from a shared headroom pool")
	flags.Var(quantityFlag{&r.payload}, "payload", "`size` of a packet's payload (default --roce-mtu)")
	flags.StringVar(&r.lookup, "lookup", "", "also show the profile in this pg_profile_lookup.ini `file`")
	asJSON := cli.JSONFlag(flags)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		methods, err := r.methods()
		if err != nil {
			return cli.Usagef("%w", err)
		}
		text, object := r.describe(methods)
		if *asJSON {
			return cli.PrintJSON(cmd.OutOrStdout(), object)
		}
		return printFabricText(cmd, text)
	}
	return cmd
}

func (r headroomRequest) methods() ([]headroomMethod, error) {
	const mostPorts, largest = 1 << 16, 1 << 20
	switch {
	case r.port.Speed == 0, min(r.port.MTU, r.chip.Cell, r.chip.TrafficMTU) < 1, max(r.port.MTU, r.chip.Cell, r.chip.TrafficMTU, r.payload) > largest:
		return nil, errors.New("--speed must be above 0, and sizes from 1 byte to 1MiB")
	case r.classes < 1 || r.classes > 8 || r.ports < 1 || r.ports > mostPorts:
		return nil, fmt.Errorf("--classes must be from 1 to 8, and --ports from 1 to %d", mostPorts)
	case !(r.chip.SmallPackets >= 0 && r.chip.SmallPackets <= 100):
		return nil, errors.New("--small-packets must be from 0 to 100")
	}
	r.chip.SmallPackets /= 100
	method := func(name string, xoff, xon, size units.Size) headroomMethod {
		return headroomMethod{name, xoff, xon, size, size * units.Size(r.classes), size * units.Size(r.classes*r.ports)}
	}
	plain, profile := r.port.Plain(), r.port.SONiC(r.chip)
	methods := []headroomMethod{method("plain", plain, 0, plain), method("sonic", profile.Xoff, profile.Xon, profile.Size)}
	if r.lookup == "" {
		return methods, nil
	}
	config, err := sonic.Load(r.lookup)
	if err != nil {
		return nil, err
	}
	row, ok := config.Find(r.port.Speed, r.port.Cable)
	if !ok {
		return nil, fmt.Errorf("%s has no profile for %v over %v or more", r.lookup, r.port.Speed, r.port.Cable)
	}
	return append(methods, method("lookup", row.Xoff, row.Xon, row.Size)), nil
}

func (r headroomRequest) describe(methods []headroomMethod) (text string, object map[string]any) {
	object = map[string]any{"version": 1}
	buffers := report.Table{Header: []string{"formula", "xoff", "xon", "a class", "a port", "the switch"}}
	for _, m := range methods {
		object[m.Name] = m
		buffers.Rows = append(buffers.Rows, []string{m.Name, fmt.Sprintf("%d", m.Xoff), fmt.Sprintf("%d", m.Xon), fmt.Sprintf("%d", m.Size), m.PerPort.String(), m.PerSwitch.String()})
	}
	payload := cmp.Or(r.payload, r.chip.TrafficMTU)
	costs := report.Table{Header: []string{fmt.Sprintf("%d bytes in", payload), "header", "efficiency", "packets a second"}}
	var framings []map[string]any
	for _, f := range headroom.Framings {
		efficiency, rate := f.Cost(r.port.Speed, payload)
		framings = append(framings, map[string]any{"name": f.Name, "header_bytes": f.Header, "efficiency": efficiency, "packets_per_second": rate})
		costs.Rows = append(costs.Rows, []string{f.Name, fmt.Sprintf("%d", f.Header), fmt.Sprintf("%.1f%%", 100*efficiency), fmt.Sprintf("%.2f million", rate/1e6)})
	}
	object["framings"] = framings
	return fmt.Sprintf("Headroom in bytes at %v over %v, for %d lossless classes on %d ports:\n\n%s\n%s",
		r.port.Speed, r.port.Cable, r.classes, r.ports, output.Columns(buffers), output.Columns(costs)), object
}
