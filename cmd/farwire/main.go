// Farwire measures, inspects and uses RDMA on any network.
package main

import (
	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/tool/cli"
)

var commands []func() *cobra.Command

// register adds a command. Each lives in its own file and calls this from init.
func register(newCommand func() *cobra.Command) { commands = append(commands, newCommand) }

func main() { cli.Main(newRoot()) }

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "farwire",
		Short: "RDMA on any network",
		Long: `Farwire does RDMA on any network, with no RDMA NIC, kernel module or root.

Results go to standard output, and progress and logs to standard error. The exit
status is 0 when done, 1 on failure, and 2 for wrong usage or input.`,
		Example: `  farwire perf                    measure RDMA between two local processes
  farwire devices                 list the devices that can be opened here
  farwire inspect traffic.pcap    decode and check captured RoCE traffic`,
	}
	for _, newCommand := range commands {
		root.AddCommand(newCommand())
	}
	return root
}
