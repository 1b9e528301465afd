#include <algorithm>
#include <atomic>
#include <cstring>

#include "core/parallel.hpp"
#include "hstu/admit/params.hpp"

namespace hyperfuse::hstu::reference {
namespace {

std::uint64_t sum_of_words(Bytes bytes, int tensor, Range64 words) {
  const auto* data = static_cast<const std::byte*>(bytes.data);
  std::uint64_t sum = 0;
  for (std::int64_t word = words.begin; word < words.end; ++word) {
    std::uint32_t halves[2];
    std::memcpy(halves, data + sizeof(halves) * word, sizeof(halves));
    sum += checksum_term(halves[0], halves[1], tensor, word);
  }
  return sum;
}

}  // namespace

void checksum(const std::vector<Bytes>& tensors, std::int64_t seed, std::int64_t* parts,
              Call& call) {
  call.enqueue_threaded([=](ThreadPool& threads) {
    std::atomic<std::uint64_t> sum = seed;
    for (int tensor = 0; tensor < std::ssize(tensors); ++tensor) {
      const Bytes bytes = tensors[tensor];
      const std::int64_t whole = bytes.count / 8;
      parallel_for(threads, whole, 2,
                   [&](Range64 words) { sum += sum_of_words(bytes, tensor, words); });
      if (8 * whole < bytes.count) sum += checksum_term_at(bytes.data, bytes.count, tensor, whole);
    }
    std::fill_n(parts, kChecksumParts, 0);
    parts[0] = static_cast<std::int64_t>(sum);
  });
}

void run(const ClearPagesParams& params, Call& call) {
  call.enqueue([params](void* /*stream*/) {
    for (const Bytes& first : params.first_pages) {
      for (const int page : params.numbers) {
        if (page >= 0 && page < params.pages)
          std::memset(static_cast<std::byte*>(first.data) + page * first.count, 0, first.count);
      }
    }
  });
}

void run(const CopyPagesParams& params, Call& call) {
  call.enqueue([params](void* /*stream*/) {
    for (std::size_t pool = 0; pool < params.first_pages.size(); ++pool) {
      const std::int64_t bytes = params.first_pages[pool].count;
      for (const PagePair numbers : params.numbers) {
        if (!are_within(numbers, params.pages)) continue;
        auto* page =
            static_cast<std::byte*>(params.first_pages[pool].data) + numbers.device * bytes;
        auto* twin =
            static_cast<std::byte*>(params.first_host_pages[pool].data) + numbers.host * bytes;
        if (params.to_device && params.to_host) {
          std::swap_ranges(page, page + bytes, twin);
        } else if (params.to_device) {
          std::copy_n(twin, bytes, page);
        } else if (params.to_host) {
          std::copy_n(page, bytes, twin);
        }
      }
    }
  });
}

void run(const AdmitParams& problem, Call& call) {
  call.enqueue([problem](void* /*stream*/) {
    const Batch& batch = problem.batch;
    const Block* open = problem.open_block();
    const auto writer =
        static_cast<std::int64_t>(problem.records != nullptr ? sum_of_parts(problem.checksum) : 0);
    for (int index = 0; index < batch.sequences; ++index) {
      reject_if(bad_offsets(Bad::offsets_of_x, batch.seq_offsets, index, batch.query_rows));
    }
    for (int index = 0; index < problem.count(open); ++index)
      reject_if(problem.bad_sequence(open, index, writer, 0, 1));
    for (int index = 0; index < problem.count(open); ++index)
      problem.write(open, index, writer, false);
  });
}

}  // namespace hyperfuse::hstu::reference
