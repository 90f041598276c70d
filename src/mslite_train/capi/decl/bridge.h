// What the bridge adds to upstream's functions. None of it changes a result.

// Why the last failed call on this thread failed.
const char *MSBridgeLastError(void);

// The instruction sets that the bundled libraries need and this CPU lacks, or "". It lives in libmslite_probe.so,
// because merely loading the others would end the process.
const char *MSBridgeMissingInstructions(void);
