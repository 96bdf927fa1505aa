package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/tool/cli"
)

// findDisk takes a node's name, address or disk ID.
func findDisk(db *meta.DB, name string) (meta.Disk, error) {
	var found []meta.Disk
	db.View(func(s *meta.State) {
		for _, d := range s.Disks {
			if d.Name == name || d.Front == name || d.ID.String() == name {
				found = append(found, d)
			}
		}
	})
	switch len(found) {
	case 0:
		return meta.Disk{}, fmt.Errorf("node %q %w; see `farstore status`", name, meta.ErrNotFound)
	case 1:
		return found[0], nil
	}
	return meta.Disk{}, cli.Usagef("%d disks go by %q; name one by its ID, such as %v", len(found), name, found[0].ID)
}

func newDrainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drain NODE",
		Short: "Move a node's copies to other nodes",
		Long: `Give NODE no new data, and wait until all its copies have been made elsewhere.
It may then be stopped for good. Interrupting the wait does not end the drain.`,
		Args: cobra.ExactArgs(1),
	}
	noWait := cmd.Flags().Bool("no-wait", false, "start the drain and return")
	return clientCommand(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		d, err := findDisk(c.DB, args[0])
		if err == nil {
			err = checkSpare(c.DB, d)
		}
		if err == nil {
			err = c.DB.ChangeDisk(cmd.Context(), d.ID, func(d *meta.Disk) { d.Draining = true })
		}
		if err != nil || *noWait {
			return err
		}
		cmd.PrintErrf("Draining %s; `farstore status` shows how far it has come.\n", cli.Printable(d.Name))
		return c.DB.Await(cmd.Context(), func(s *meta.State) bool { return !holdsExtents(s, d) })
	})
}

func holdsExtents(s *meta.State, d meta.Disk) bool {
	for _, e := range s.Extents {
		if e.On(d.ID) {
			return true
		}
	}
	return false
}

// checkSpare refuses a drain that could never end.
func checkSpare(db *meta.DB, d meta.Disk) (err error) {
	db.View(func(s *meta.State) {
		left, needed := s.Domains(func(other meta.Disk) bool { return other.ID != d.ID && s.Live[other.ID] }), 0
		for _, v := range s.Volumes {
			needed = max(needed, v.Copies)
		}
		if left < needed {
			err = fmt.Errorf("volumes need %d failure domains, and %d would be left; add a node first", needed, left)
		}
	})
	return err
}

func newUndrainCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "undrain NODE", Short: "Let a node take data again", Args: cobra.ExactArgs(1)}
	return clientCommand(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		d, err := findDisk(c.DB, args[0])
		if err != nil {
			return err
		}
		return c.DB.ChangeDisk(cmd.Context(), d.ID, func(d *meta.Disk) { d.Draining = false })
	})
}

func newForgetCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "forget NODE", Short: "Remove a stopped node whose copies have been replaced", Args: cobra.ExactArgs(1)}
	return clientCommand(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		d, err := findDisk(c.DB, args[0])
		if err != nil {
			return err
		}
		c.DB.View(func(s *meta.State) {
			if s.Live[d.ID] || holdsExtents(s, d) {
				err = fmt.Errorf("node %s is running or still has copies; drain it and stop it first", d.Name)
			}
		})
		if err != nil {
			return err
		}
		return c.DB.ForgetDisk(cmd.Context(), d.ID)
	})
}
