package wire

// CardKind says what a Card is for.
type CardKind uint8

// Kinds of card. The first two tie a QP to the device of its peer, and the others
// ask whether that device is still there.
const (
	CardOffer CardKind = iota + 1
	CardReply
	CardAsk
	CardHere
)

// CardLen is the size of a Card. With a key, a tag follows it.
const CardLen = 32

// Card is the body of an ExtCard packet: docs/formats/roce.md.
type Card struct {
	Kind  CardKind
	SrcQP uint32
	// PSN, in an offer and its reply, is the first of the QP that made the offer.
	// Only its peer knows that.
	PSN uint32
	// From and Port are the sender's name for lifelines. To is the receiver's ID,
	// in the last two kinds.
	From, To uint64
	Port     uint16
}

// Append adds CardLen bytes to b.
func (c *Card) Append(b []byte) []byte {
	b = be.AppendUint16(append(b, byte(c.Kind), 0), c.Port)
	b = be.AppendUint32(be.AppendUint32(b, c.SrcQP), c.PSN)
	return be.AppendUint32(be.AppendUint64(be.AppendUint64(b, c.From), c.To), 0)
}

// Parse reads a Card and returns what follows it.
func (c *Card) Parse(b []byte) (rest []byte, err error) {
	if len(b) < CardLen || b[0] < byte(CardOffer) || b[0] > byte(CardHere) {
		return nil, ErrBadFrame
	}
	*c = Card{
		Kind: CardKind(b[0]), Port: be.Uint16(b[2:]), SrcQP: be.Uint32(b[4:]), PSN: be.Uint32(b[8:]),
		From: be.Uint64(b[12:]), To: be.Uint64(b[20:]),
	}
	return b[CardLen:], nil
}
