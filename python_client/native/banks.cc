// The banks' figures, and this process's cache, limits and allocators in them.
#include "mtier/allocator.h"
#include "python_client/native/client.h"

namespace mtier::python {
namespace {

auto BankFields(const BankInfo& bank) {
  return std::tuple(bank.id, bank.name, bank.kind, bank.state, bank.capacity_bytes,
                    bank.leased_bytes, bank.available_bytes, bank.peak_bytes, bank.reserve_bytes,
                    bank.written_bytes, bank.read_bytes, bank.overflow_bank_id, bank.detail,
                    bank.fallbacks);
}

std::vector<Ref> ListBanks(const Client& client) {
  std::vector<Ref> banks;
  for (const BankInfo& bank : Ask<&mtier::Client::Banks>(client)) {
    banks.push_back(ToPython(BankFields(bank)));
  }
  return banks;
}

auto DescribeBank(const Client& client, const BankRef& bank) {
  return BankFields(Ask<&mtier::Client::Bank>(client, bank));
}

// Only the look-up of a bank needs the daemon.
mtier_usage TotalUsage(const Client& client) {
  const GilReleased released;  // past the cache limit, it unpins segments
  return client.connection->Usage();
}

auto GetUsage(const Client& client, const BankRef& bank) {
  const mtier_usage usage =
      bank.c_str() == nullptr ? TotalUsage(client) : Ask<&mtier::Client::Usage>(client, bank);
  return std::tuple(usage.active_bytes, usage.peak_bytes, usage.cached_bytes, usage.leased_bytes,
                    usage.wired_bytes, usage.memory_limit, usage.cache_limit, usage.wired_limit,
                    usage.leases_taken);
}

auto GetAllocator(const Client& client, const BankRef& bank, bool is_sole) {
  return Interruptibly([=, connection = client.connection] {
    mtier_allocator found = MTIER_ALLOCATOR_INIT;
    const uint32_t flags = is_sole ? MTIER_SOLE_ALLOCATOR : 0;
    Check(mtier_get_allocator(connection->get(), bank.c_str(), flags, &found));
    return std::tuple(reinterpret_cast<void*>(found.allocate),
                      reinterpret_cast<void*>(found.release),
                      reinterpret_cast<void*>(found.record_stream));
  });
}

void KeepForever(PyObject* object) { Py_INCREF(object); }

uint64_t ParseSize(const std::string& text) {
  uint64_t bytes = 0;
  Check(mtier_parse_size(text.c_str(), &bytes));
  return bytes;
}

auto DescribeDevice(int32_t device) {
  const GilReleased released;
  mtier_device_info info = MTIER_DEVICE_INFO_INIT;
  Check(mtier_describe_device(device, &info));
  return std::tuple(std::string(info.name), std::string(info.uuid), info.memory_bytes,
                    mtier_recommended_working_set());
}

}  // namespace

void AddBanks(PyObject* module) {
  using Connection = mtier::Client;
  AddFunctions(module,
               {Function<ListBanks>("list_banks"), Function<DescribeBank>("describe_bank"),
                Function<GetUsage>("usage"),
                Function<Ask<&Connection::Reserve, uint64_t, BankRef, int>>("reserve"),
                Function<Ask<&Connection::Trim, BankRef>>("trim"),
                Function<Ask<&Connection::ResetPeak, BankRef>>("reset_peak"),
                Function<Ask<&Connection::SetLimit, mtier_limit, uint64_t, BankRef>>("set_limit"),
                Function<GetAllocator>("get_allocator"), Function<KeepForever>("keep_forever"),
                Function<ParseSize>("parse_size"), Function<DescribeDevice>("describe_device"),
                Function<mtier_physical_memory>("physical_memory")});
}

}  // namespace mtier::python
