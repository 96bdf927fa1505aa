package sim

import (
	"testing"

	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/status"
)

func TestCopiesThatComeToShareADomainAreMovedApart(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 100)
		c.kill(c.nodes[1])
		c.nodes[1].domain = c.nodes[0].domain
		c.start(c.nodes[1])
		c.eventually("it is degraded with every node up", func(s status.Cluster) bool {
			return s.Nodes[1].State == status.Up && s.Nodes[1].Domain == s.Nodes[0].Domain && s.DegradedExtents > 0
		})
		c.addNode("")
		c.awaitHealth()
		c.admin.DB.View(func(s *meta.State) {
			for _, e := range s.Extents {
				if domains := s.Domains(func(d meta.Disk) bool { return e.On(d.ID) }); e.Length > 0 && domains != 3 {
					c.Errorf("extent %+v is in %d domains", e, domains)
				}
			}
		})
		a.verify()
	})
}
