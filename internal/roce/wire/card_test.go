package wire

import "testing"

func FuzzCard(f *testing.F) {
	f.Add((&Card{Kind: CardHere, SrcQP: 1, PSN: 2, From: 3, To: 4, Port: 5}).Append(nil))
	f.Add(make([]byte, CardLen))
	f.Fuzz(func(t *testing.T, b []byte) {
		var card, again Card
		rest, err := card.Parse(b)
		if err != nil {
			return
		}
		if _, err := again.Parse(card.Append(nil)); err != nil || again != card || len(rest) != len(b)-CardLen {
			t.Errorf("%+v came back as %+v, with %v", card, again, err)
		}
	})
}
