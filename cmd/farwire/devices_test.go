package main

import (
	"strings"
	"testing"
)

func TestDevicesStartWithRoCE(t *testing.T) {
	if stdout, _ := runFarwire(t, 0, "devices", "-v"); !strings.HasPrefix(stdout, "roce:") || !strings.Contains(stdout, "max_qps") {
		t.Error(stdout)
	}
	first := runFarwireJSON(t, 0, "devices")["devices"].([]any)[0].(map[string]any)
	if qps, _ := first["limits"].(map[string]any)["max_qps"].(float64); qps < 131_071 {
		t.Errorf("the default device is %v", first)
	}
}
