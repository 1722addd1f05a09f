// What an emulated kernel calls in scheduler.cpp.
extern "C" {
struct Place {
  int thread;
  unsigned block, blocks;
};
extern Place emulated;

void emulate_barrier();
// Returns all 32 lanes' values, once they have all come.
const unsigned long long* emulate_exchange(unsigned long long value);
// See multiply_on_tensor_cores in kernels_cu/device/intrinsics.cuh.
void emulate_tensor_cores(float* sums, const unsigned* a, const unsigned* b, bool is_bfloat16);
// The block's object for this key.
void* emulate_shared(const void* key, unsigned long bytes);
void emulate_cluster_arrive();
void emulate_cluster_wait();
void emulate_open_mailbox(void* mailbox);
void emulate_expect_mail(void* mailbox, int bytes);
void emulate_send_mail(void* to, unsigned word, void* mailbox, int rank);
void emulate_wait_for_mail(void* mailbox, unsigned parity);
void emulate_wait_for_previous();
// Faults on a misaligned address, or on one used before emulate_wait_for_previous.
void emulate_access(const void* address, int bytes);
}
