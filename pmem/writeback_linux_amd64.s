#include "textflag.h"

#define EACH_LINE(OP) \
loop:                 \
	OP (AX)       \
	ADDQ $64, AX  \
	DECQ CX       \
	JNZ  loop     \
	SFENCE

TEXT ·clwb(SB), NOSPLIT, $0-16
	MOVQ first+0(FP), AX
	MOVQ count+8(FP), CX
	EACH_LINE(CLWB)
	RET

TEXT ·clflushopt(SB), NOSPLIT, $0-16
	MOVQ first+0(FP), AX
	MOVQ count+8(FP), CX
	EACH_LINE(CLFLUSHOPT)
	RET

TEXT ·clflush(SB), NOSPLIT, $0-16
	MOVQ first+0(FP), AX
	MOVQ count+8(FP), CX
	EACH_LINE(CLFLUSH)
	RET

TEXT ·extendedFeatures(SB), NOSPLIT, $0-4
	MOVL $0, ret+0(FP)
	XORL AX, AX
	CPUID
	CMPL AX, $7
	JB   done
	MOVL $7, AX
	XORL CX, CX
	CPUID
	MOVL BX, ret+0(FP)

done:
	RET
