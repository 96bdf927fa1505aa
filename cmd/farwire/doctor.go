package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/tool/cli"
	"github.com/farwire/farwire/internal/tool/doctor"
)

func init() { register(newDoctorCommand) }

func newDoctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor [PEER]",
		Short: "Check this host, and the path to a peer",
		Long: `Doctor checks socket buffers, offloads, the port, RDMA hardware and the limit on
locked memory, and gives the fix for whatever it finds. It changes nothing.

With PEER, which is HOST or HOST:PORT, it also checks UDP reachability, the path's
MTU, NAT and ECN. Run 'farwire doctor --listen' there first. A RoCE device in its
place shows only that it can be reached.

The exit status is 1 if a check fails, and 0 if there are only warnings.`,
		Example: `  farwire doctor

  farwire doctor --listen 10.0.0.2:4791    # on one host
  farwire doctor 10.0.0.2                  # on another`,
		Args: cobra.MaximumNArgs(1),
	}
	flags, asJSON := cli.AddDeviceFlags(cmd, "roce:"), cli.JSONFlag(cmd.Flags())
	listen := cmd.Flags().String("listen", "", "answer other doctors at the UDP address `HOST:PORT`, until stopped")
	timeout := cmd.Flags().Duration("timeout", 2*time.Second, "how long the peer has to answer")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		switch listening := cmd.Flags().Changed("listen"); {
		case listening && len(args) > 0:
			return cli.Usagef("give --listen on one host, and PEER on the other")
		case listening:
			return answerDoctors(cmd, *listen)
		case *timeout <= 0:
			return cli.Usagef("--timeout is %v; want one above zero, as in 5s", *timeout)
		}
		d := doctor.Doctor{Device: flags.Device, Patience: *timeout}
		d.Config.KeyFile = flags.KeyFile
		if err := d.Config.Mode.UnmarshalText([]byte(flags.Mode)); err != nil {
			return err
		}
		findings, err := examine(cmd.Context(), &d, args)
		if err != nil {
			return err
		}
		return printFindings(cmd.OutOrStdout(), findings, *asJSON)
	}
	return cmd
}

func examine(ctx context.Context, d *doctor.Doctor, peers []string) ([]doctor.Finding, error) {
	findings, err := d.Host()
	if err != nil || len(peers) == 0 {
		return findings, blameSettings(err)
	}
	peer, err := resolveUDP(ctx, peers[0])
	if err != nil {
		return nil, err
	}
	if ip := peer.Addr(); !ip.IsValid() || ip.IsUnspecified() || ip.IsMulticast() || peer.Port() == 0 {
		return nil, cli.Usagef("%q is not one peer; want HOST or HOST:PORT, as in 10.0.0.2:4791", peers[0])
	}
	more, err := d.Peer(ctx, peer)
	return append(findings, more...), err
}

// resolveUDP reads HOST, HOST:PORT or :PORT.
func resolveUDP(ctx context.Context, text string) (netip.AddrPort, error) {
	host, port := strings.Trim(text, "[]"), uint64(wire.Port)
	if h, p, err := net.SplitHostPort(text); err == nil {
		host = h
		if port, err = strconv.ParseUint(p, 10, 16); err != nil {
			return netip.AddrPort{}, cli.Usagef("the port of %q is not a number up to 65535", text)
		}
	}
	ip, err := device.ResolveHost(ctx, host)
	return netip.AddrPortFrom(ip, uint16(port)), err
}

func answerDoctors(cmd *cobra.Command, address string) error {
	if err := checkHostPort("listen", address); err != nil {
		return err
	}
	addr, err := resolveUDP(cmd.Context(), address)
	if err != nil {
		return err
	}
	responder, err := doctor.Listen(addr)
	if err != nil {
		return err
	}
	slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil)).Info("listening", "address", responder.Addr())
	return responder.Serve(cmd.Context())
}

func printFindings(out io.Writer, findings []doctor.Finding, asJSON bool) (err error) {
	if asJSON {
		err = cli.PrintJSON(out, map[string]any{"findings": findings})
	} else {
		var cells [][]string
		for _, f := range findings {
			if cells = append(cells, []string{string(f.Status), f.Check, f.Detail}); f.Fix != "" {
				cells = append(cells, []string{"", "", "Fix: " + f.Fix})
			}
		}
		_, err = fmt.Fprintln(out, strings.Join(align("", cells), "\n"))
	}
	if err == nil && slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Status == doctor.Fail }) {
		return cli.Exit(cli.StatusFailed)
	}
	return err
}
