package inspect

import (
	"fmt"
	"net"
)

// addPause reports whether a MAC control frame is a pause, and if so counts it.
func (in *inspector) addPause(l link) bool {
	const linkPause, priorityPause = 0x0001, 0x0101
	b := l.data
	var classes uint16
	var quanta [8]uint16 // of 512 bit times; 0 resumes
	switch {
	case len(b) >= 20 && be.Uint16(b) == priorityPause:
		classes = be.Uint16(b[2:])
		for class := range quanta {
			quanta[class] = be.Uint16(b[4+2*class:])
		}
	case len(b) >= 4 && be.Uint16(b) == linkPause:
		classes = 0xff
		for class := range quanta {
			quanta[class] = be.Uint16(b[2:])
		}
	default:
		return false
	}

	in.report.PauseFrames++
	source, text := in.pauseSource(l.source), "PFC"
	if be.Uint16(b) == linkPause {
		text = "Pause"
	}
	for class, time := range quanta {
		switch {
		case classes>>class&1 == 0:
			continue
		case time == 0:
			source.Resumes[class]++
		default:
			source.Pauses[class]++
		}
		text += fmt.Sprintf(" class%d=%d", class, time)
	}
	if in.Listing != nil {
		in.list(source.Source + "  " + text)
	}
	return true
}

func (in *inspector) pauseSource(mac []byte) *PauseSource {
	source := in.pauses[[6]byte(mac)]
	if source == nil {
		source = &PauseSource{Source: net.HardwareAddr(mac).String()}
		if len(in.pauses) < maxPauseSources {
			in.pauses[[6]byte(mac)] = source
			in.report.PauseSources = append(in.report.PauseSources, source)
		}
	}
	return source
}
