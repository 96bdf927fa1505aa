package main

import (
	"errors"
	"fmt"
	"net"
	"os"
	"runtime/pprof"
	"time"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/tool/cli"
	"github.com/farwire/farwire/internal/tool/perf"
	"github.com/farwire/farwire/verbs"
)

func init() { register(newPerfCommand) }

// perfOptions holds the flags that perf shares with its subcommands.
type perfOptions struct {
	device     *cli.DeviceFlags
	asJSON     *bool
	connect    string
	report     string
	cpuProfile string
}

// perfCommands lists the subcommands. A file that adds one appends to it in init.
var perfCommands = []func(*perfOptions) *cobra.Command{
	qpTestCommand(perf.Write, "Measure RDMA Write"),
	qpTestCommand(perf.Read, "Measure RDMA Read"),
	qpTestCommand(perf.Send, "Measure Send and receive"),
	qpTestCommand(perf.Atomic, "Measure fetch-and-add"),
}

func newPerfCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "perf",
		Short: "Measure throughput and latency",
		Long: `Perf measures RDMA between two processes. With no command it takes a short tour,
with TCP beside it.

The other end is a child process on loopback, unless --connect names a server.
'farwire perf --listen' is that server, and serves any test until stopped.`,
		Example: `  farwire perf
  farwire perf write --size 64k --verify
  farwire perf send --latency
  farwire perf --report perf.html

  farwire perf --listen 10.0.0.2:7470              # on one host
  farwire perf read --connect 10.0.0.2:7470        # on another`,
	}
	o := &perfOptions{device: cli.AddDeviceFlags(cmd, "roce:"), asJSON: cli.JSONFlag(cmd.PersistentFlags())}
	shared := cmd.PersistentFlags()
	shared.StringVar(&o.connect, "connect", "", "use the server at `HOST:PORT`, not a child process")
	shared.StringVar(&o.report, "report", "", "also write a self-contained HTML page with plots to `file`")
	shared.StringVar(&o.cpuProfile, "cpu-profile", "", "write a CPU profile to `file`, and the child's to file.child")
	shared.Lookup("cpu-profile").Hidden = true

	tour := perf.Test{Duration: 500 * time.Millisecond, Verify: true}
	addRunFlags(cmd, &tour)
	addMTUFlag(cmd, &tour)
	server := addPerfServerFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if cmd.Flags().Changed("listen") {
			return o.profiled(func() error { return server.serve(cmd, o) })
		}
		return o.tour(cmd, tour)
	}
	for _, newCommand := range perfCommands {
		cmd.AddCommand(newCommand(o))
	}
	return cmd
}

func addRunFlags(cmd *cobra.Command, test *perf.Test) {
	cmd.Flags().DurationVar(&test.Duration, "duration", test.Duration, "how long a test runs, as in 500ms or 10s")
	cmd.Flags().BoolVar(&test.Verify, "verify", test.Verify, "check every byte that arrives")
}

func addMTUFlag(cmd *cobra.Command, test *perf.Test) {
	cmd.Flags().IntVar(&test.MTU, "mtu", 0, "payload `bytes` in a packet, 256 to 4096 (default: the most that the path carries)")
}

func qpTestCommand(op perf.Op, short string) func(*perfOptions) *cobra.Command {
	return func(o *perfOptions) *cobra.Command {
		cmd, test := o.testCommand(op, short)
		addMTUFlag(cmd, test)
		flags := cmd.Flags()
		flags.IntVar(&test.QPs, "qps", 1, "queue pairs that share the work")
		flags.IntVar(&test.IdleQPs, "idle-qps", 0, "further queue pairs that are connected and left idle")
		flags.IntVar(&test.Depth, "depth", 0, "requests outstanding on each queue pair (default: by size)")
		flags.IntVar(&test.Batch, "batch", 0, "requests posted in one call (default: by size)")
		return cmd
	}
}

// testCommand returns a command with the flags that every test has, and the
// test that they fill in.
func (o *perfOptions) testCommand(op perf.Op, short string) (*cobra.Command, *perf.Test) {
	cmd := &cobra.Command{
		Use: string(op), Short: short, Args: cobra.NoArgs,
		Example: fmt.Sprintf("  farwire perf %[1]s --duration 10s --verify\n  farwire perf %[1]s --latency --json", op),
	}
	test := &perf.Test{Op: op, Duration: 2 * time.Second}
	var size cli.Size
	wait := "poll"
	addRunFlags(cmd, test)
	cmd.Flags().Var(&size, "size", "bytes in a message (default 1MiB; 64 with --latency; always 8 for an atomic)")
	cmd.Flags().BoolVar(&test.Latency, "latency", false, "time round trips, one message at a time")
	cli.ChoiceFlag(cmd, &wait, "wait", "how both sides wait: spin; call CQ.Wait, which spins up to 50 µs and then sleeps; or sleep at once",
		"poll", "block", "sleep")

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		test.Size, test.Block, test.Sleep = int64(size), wait != "poll", wait == "sleep"
		if !cmd.Flags().Changed("size") {
			test.Size = defaultSize(test)
		}
		results, err := o.runTests(cmd, *test)
		switch {
		case err != nil:
			return err
		case *o.asJSON:
			err = cli.PrintJSON(cmd.OutOrStdout(), results[0])
		default:
			err = printResult(cmd.OutOrStdout(), results[0])
		}
		return errors.Join(err, o.writeReport(results, nil))
	}
	return cmd, test
}

func defaultSize(test *perf.Test) int64 {
	switch {
	case test.Op == perf.Atomic:
		return 8
	case test.Latency:
		return 64
	}
	return 1 << 20
}

// runTests runs each test against the server, or against one child.
func (o *perfOptions) runTests(cmd *cobra.Command, tests ...perf.Test) (results []perf.Result, err error) {
	for _, test := range tests {
		if err := test.Check(); err != nil {
			return nil, cli.Usagef("%w", err)
		}
	}
	if o.report != "" {
		if err := checkReportPath(o.report); err != nil {
			return nil, err
		}
	}
	client := perf.Client{Server: o.connect}
	if client.Device, err = o.perfDevice(); err != nil {
		return nil, err
	}
	if cmd.Flags().Changed("connect") {
		err = checkHostPort("connect", o.connect)
	} else {
		var stop func()
		if client.Server, stop, err = o.startChild(cmd, client.Device); err == nil {
			defer stop()
		}
	}
	if err != nil {
		return nil, err
	}
	err = o.profiled(func() error {
		progress := newPerfProgress(cmd.ErrOrStderr(), tests)
		defer progress.finish()
		for _, test := range tests {
			client.Progress = progress.begin(test)
			result, err := client.Run(cmd.Context(), test)
			if err != nil {
				return blameSettings(err)
			}
			results = append(results, result)
		}
		return nil
	})
	return results, err
}

func (o *perfOptions) perfDevice() (perf.Device, error) {
	device := perf.Device{Name: o.device.Device, KeyFile: o.device.KeyFile}
	return device, device.Mode.UnmarshalText([]byte(o.device.Mode))
}

// blameSettings makes wrong usage of a device's refusal of its settings.
func blameSettings(err error) error {
	if errors.Is(err, verbs.ErrInvalid) || errors.Is(err, os.ErrNotExist) {
		return cli.Usagef("%w", err)
	}
	return err
}

func checkHostPort(flag, address string) error {
	_, port, err := net.SplitHostPort(address)
	if err == nil {
		_, err = net.LookupPort("tcp", port)
	}
	if err != nil {
		return cli.Usagef("--%s is %q; want HOST:PORT, as in 10.0.0.2:7470", flag, address)
	}
	return nil
}

func (o *perfOptions) profiled(run func() error) error {
	if o.cpuProfile == "" {
		return run()
	}
	file, err := os.Create(o.cpuProfile)
	if err != nil {
		return err
	}
	if err = pprof.StartCPUProfile(file); err == nil {
		err = run()
		pprof.StopCPUProfile()
	}
	return errors.Join(err, file.Close())
}
