package main

import (
	"log"

	"github.com/farwire/farwire/internal/roce/transport"
	"github.com/farwire/farwire/verbs"
)

// The test adds this file to cmd/farstore. It limits the UDP device, and shows that the limits hold.
func init() {
	transport.Limits.MaxSRQs, transport.Limits.MaxRecvSpans, transport.Limits.MaxSendSpans = 0, 1, 1
	device := opened(verbs.Open("roce://127.0.0.1:0"))
	defer device.Close()
	pd, cq := opened(device.NewPD()), opened(device.NewCQ(8))
	_, srqErr := pd.NewSRQ(verbs.SRQConfig{MaxRecvs: 1})
	_, spansErr := pd.NewQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq, MaxRecvSpans: 2})
	if srqErr != nil && spansErr != nil {
		log.Printf("the device refuses an SRQ and a second span: %v; %v", srqErr, spansErr)
	}
}

func opened[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}
