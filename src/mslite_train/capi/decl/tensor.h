// The signatures of upstream's tensor_c.h.

typedef void *MSTensorHandle;

// Borrows `data`, which may be null. `shape` may not be, even for a scalar.
MSTensorHandle MSTensorCreate(const char *name, MSDataType type, const int64_t *shape, size_t rank, const void *data,
                              size_t size);
void MSTensorDestroy(MSTensorHandle *tensor);
MSTensorHandle MSTensorClone(MSTensorHandle tensor);
void MSTensorSetName(MSTensorHandle tensor, const char *name);
const char *MSTensorGetName(MSTensorHandle tensor);
void MSTensorSetDataType(MSTensorHandle tensor, MSDataType type);
MSDataType MSTensorGetDataType(MSTensorHandle tensor);
void MSTensorSetShape(MSTensorHandle tensor, const int64_t *shape, size_t rank);
const int64_t *MSTensorGetShape(MSTensorHandle tensor, size_t *rank);
void MSTensorSetFormat(MSTensorHandle tensor, MSFormat format);
MSFormat MSTensorGetFormat(MSTensorHandle tensor);
// The tensor will free `data`, so it must come from malloc. What it held before becomes the caller's.
void MSTensorSetData(MSTensorHandle tensor, void *data);
const void *MSTensorGetData(MSTensorHandle tensor);
void *MSTensorGetMutableData(MSTensorHandle tensor);
int64_t MSTensorGetElementNum(MSTensorHandle tensor);
size_t MSTensorGetDataSize(MSTensorHandle tensor);
