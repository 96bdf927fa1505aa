package wire

// madCodec moves fields to or from a MAD, so that one description of each
// message serves both directions.
type madCodec struct {
	b      []byte
	encode bool // b starts zeroed
}

// madField moves width bits, which start skip bits into the byte at offset.
func madField[T ~uint8 | ~uint16 | ~uint32 | ~uint64](c madCodec, v *T, offset, skip, width int) {
	span := c.b[offset : offset+(skip+width+7)/8]
	shift, mask := len(span)*8-skip-width, ^uint64(0)>>(64-width)
	if c.encode {
		bits := (uint64(*v) & mask) << shift
		for i := len(span) - 1; i >= 0; i-- {
			span[i] |= byte(bits)
			bits >>= 8
		}
		return
	}
	var bits uint64
	for _, b := range span {
		bits = bits<<8 | uint64(b)
	}
	*v = T(bits >> shift & mask)
}

func (c madCodec) flag(v *bool, offset, skip int) {
	bit := byte(0x80) >> skip
	if !c.encode {
		*v = c.b[offset]&bit != 0
	} else if *v {
		c.b[offset] |= bit
	}
}

func (c madCodec) gid(v *[16]byte, offset int) {
	if c.encode {
		copy(c.b[offset:], v[:])
	} else {
		copy(v[:], c.b[offset:])
	}
}

// vendor moves a vendor ID whose bytes lie apart, the highest first.
func (c madCodec) vendor(v *uint32, high, middle, low int) {
	if c.encode {
		c.b[high], c.b[middle], c.b[low] = byte(*v>>16), byte(*v>>8), byte(*v)
	} else {
		*v = uint32(c.b[high])<<16 | uint32(c.b[middle])<<8 | uint32(c.b[low])
	}
}

// info moves additional information and its length.
func (c madCodec) info(v *[]byte, offset, lengthOffset, lengthWidth int) {
	const most = 72
	var length uint8
	if c.encode {
		length = uint8(copy(c.b[offset:offset+most], *v))
	}
	madField(c, &length, lengthOffset, 0, lengthWidth)
	if !c.encode && length > 0 {
		*v = c.b[offset : offset+min(int(length), most)]
	}
}

func (m *CMMessage) layout(c madCodec) {
	madField(c, &m.Transaction, 8, 0, 64)
	if m.Kind == CMReq || m.Kind == CMRep || m.Kind == CMSIDRRep {
		madField(c, &m.ECE.Options, 20, 0, 32)
	}
	c.b = c.b[madHeaderSize:]
	madField(c, &m.LocalID, 0, 0, 32)
	if m.Kind != CMReq && m.Kind < CMSIDRReq {
		madField(c, &m.RemoteID, 4, 0, 32)
	}
	switch m.Kind {
	case CMReq:
		m.layoutReq(c)
		m.Path.layout(c)
	case CMMRA:
		madField(c, &m.Subject, 8, 0, 2)
		madField(c, &m.ServiceTimeout, 9, 0, 5)
	case CMRej:
		madField(c, &m.Subject, 8, 0, 2)
		madField(c, &m.Reason, 10, 0, 16)
		c.info(&m.Info, 12, 9, 7)
	case CMRep:
		m.layoutRep(c)
	case CMDReq:
		madField(c, &m.QPN, 8, 0, 24)
	case CMSIDRReq:
		madField(c, &m.PKey, 4, 0, 16)
		madField(c, &m.Service, 8, 0, 64)
	case CMSIDRRep:
		madField(c, &m.Status, 4, 0, 8)
		c.vendor(&m.ECE.Vendor, 6, 7, 11)
		madField(c, &m.QPN, 8, 0, 24)
		madField(c, &m.Service, 12, 0, 64)
		madField(c, &m.QKey, 20, 0, 32)
		c.info(&m.Info, 24, 5, 8)
	}
}

func (m *CMMessage) layoutReq(c madCodec) {
	c.vendor(&m.ECE.Vendor, 5, 6, 7)
	madField(c, &m.Service, 8, 0, 64)
	madField(c, &m.GUID, 16, 0, 64)
	madField(c, &m.QKey, 28, 0, 32)
	madField(c, &m.QPN, 32, 0, 24)
	madField(c, &m.ResponderResources, 35, 0, 8)
	madField(c, &m.InitiatorDepth, 39, 0, 8)
	madField(c, &m.RemoteTimeout, 43, 0, 5)
	madField(c, &m.Transport, 43, 5, 2)
	c.flag(&m.FlowControl, 43, 7)
	madField(c, &m.PSN, 44, 0, 24)
	madField(c, &m.LocalTimeout, 47, 0, 5)
	madField(c, &m.Retries, 47, 5, 3)
	madField(c, &m.PKey, 48, 0, 16)
	madField(c, &m.MTU, 50, 0, 4)
	madField(c, &m.RNRRetries, 50, 5, 3)
	madField(c, &m.CMRetries, 51, 0, 4)
	c.flag(&m.SRQ, 51, 4)
	madField(c, &m.ExtendedType, 51, 5, 3)
}

func (p *CMPath) layout(c madCodec) {
	madField(c, &p.LocalLID, 52, 0, 16)
	madField(c, &p.RemoteLID, 54, 0, 16)
	c.gid(&p.LocalGID, 56)
	c.gid(&p.RemoteGID, 72)
	madField(c, &p.FlowLabel, 88, 0, 20)
	madField(c, &p.PacketRate, 91, 2, 6)
	madField(c, &p.TrafficClass, 92, 0, 8)
	madField(c, &p.HopLimit, 93, 0, 8)
	madField(c, &p.ACKTimeout, 95, 0, 5)
}

func (m *CMMessage) layoutRep(c madCodec) {
	madField(c, &m.QKey, 8, 0, 32)
	madField(c, &m.QPN, 12, 0, 24)
	c.vendor(&m.ECE.Vendor, 15, 19, 23)
	madField(c, &m.PSN, 20, 0, 24)
	madField(c, &m.ResponderResources, 24, 0, 8)
	madField(c, &m.InitiatorDepth, 25, 0, 8)
	madField(c, &m.ACKDelay, 26, 0, 5)
	c.flag(&m.FlowControl, 26, 7)
	madField(c, &m.RNRRetries, 27, 0, 3)
	c.flag(&m.SRQ, 27, 3)
	madField(c, &m.GUID, 28, 0, 64)
}
