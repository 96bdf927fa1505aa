package verbs

import "github.com/farwire/farwire/internal/rdma/device"

func init() {
	device.Behind = func(public any) any {
		switch p := public.(type) {
		case *Device:
			return p.backend
		case *QP:
			return p.backend
		case *MR:
			return p.backend
		}
		return nil
	}
}
