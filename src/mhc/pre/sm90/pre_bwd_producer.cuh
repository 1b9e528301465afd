// The producer warps of pre_bwd.cu store what the consumers leave in a stage, and load it again.
#pragma once

#include "mhc/pre/sm90/pre_bwd_storage.cuh"
#include "ptx/tma.cuh"

namespace hyperfuse::mhc::sm90::backward {

template <class C>
class Producer {
 public:
  HF_DEVICE explicit Producer(const Block<C>& block)
      : block_(block), params_(block.params), shared_(block.shared) {}

  HF_DEVICE void run_inputs() const {
    HF_NO_UNROLL
    for (int tile = -C::kStages; tile < 0 || block_.has_tile(tile); ++tile) {
      if (tile >= 0) shared_.consumed[C::stage_index(tile)].wait(C::phase(tile));
      if (ptx::elect_one()) {
        ptx::fence_async_proxy();
        if (tile >= 0) store_gradients(tile);
        if (block_.has_tile(tile + C::kStages)) load_inputs(tile + C::kStages);
      }
      __syncwarp();
      prefetch_coefficients(tile + C::kStages);
    }
  }

  HF_DEVICE void run_later() const {
    HF_NO_UNROLL
    for (int tile = -kLaterStages; tile < 0 || block_.has_tile(tile); ++tile) {
      PostSums sums{};
      if (tile >= 0) {
        shared_.consumed[C::stage_index(tile)].wait(C::phase(tile));
        sums = add_post_sums(tile);
      }
      __syncwarp();
      if (block_.has_tile(tile + kLaterStages) && ptx::elect_one()) load_later(tile + kLaterStages);
      __syncwarp();
      // After the loads, whose fence would wait for these stores.
      if (tile >= 0) store(sums, block_.first_token(tile) + lane_g());
    }
  }

 private:
  // Lane 4 g + t has token g's sums for row t of `comb` and entry t of `post`.
  struct PostSums {
    float4 of_comb;
    float of_post;
  };

  HF_DEVICE auto& inputs(int tile, int panel) const {
    return shared_.inputs[C::stage_index(tile)][panel].rows;
  }

  HF_DEVICE PostSums add_post_sums(int tile) const {
    using gpu::operator+=;
    PostSums sums{};
#pragma unroll 4
    for (int warp = 0; warp < kConsumerWarps; ++warp) {
      const auto unit = [&](int row) {
        return shared_.later[tile & 1][warp / 2].unit(row, lane_g(), warp % 2 * kPairs + lane_t());
      };
      sums.of_comb += *reinterpret_cast<const float4*>(unit(0));
      sums.of_post += *reinterpret_cast<const float*>(unit(1));
    }
    return sums;
  }

  HF_DEVICE void store(const PostSums& sums, std::int64_t token) const {
    if (token >= params_.token_count) return;
    float* part = params_.post_parts +
                  (token * params_.column_tiles + block_.column_tile) * post_part_stride(kStreams);
    part[lane_t()] = sums.of_post;
    reinterpret_cast<float4*>(part)[1 + lane_t()] = sums.of_comb;
  }

  HF_DEVICE void store_gradients(int tile) const {
    block_.for_panels(tile, [&](int panel, const auto& at) {
      ptx::tma_store(params_.tma_grad_x, at, inputs(tile, panel)[0]);
      if constexpr (C::kPost) ptx::tma_store(params_.tma_grad_h, at, inputs(tile, panel)[kHRow]);
    });
    ptx::tma_store_commit();
    ptx::tma_store_wait();
  }

  HF_DEVICE void load_inputs(int tile) const {
    ptx::Barrier& loaded = shared_.loaded[C::stage_index(tile)];
    loaded.arrive_and_expect_tx(sizeof(shared_.inputs[0]));
    block_.for_panels(tile, [&](int panel, const auto& at) {
      ptx::tma_load(inputs(tile, panel)[0], params_.tma_x, at, loaded);
      ptx::tma_load(inputs(tile, panel)[kGradYRow], params_.tma_grad_y, at, loaded);
      if constexpr (C::kPost) ptx::tma_load(inputs(tile, panel)[kHRow], params_.tma_h, at, loaded);
    });
  }

  // It also prefetches the next tile's.
  HF_DEVICE void load_later(int tile) const {
    ptx::Barrier& loaded = shared_.later_loaded[tile & 1];
    const int first_stream = params_.backward.grad_x_from_later ? 0 : kStreams;  // Or zeros.
    ptx::fence_async_proxy();
    loaded.arrive_and_expect_tx(sizeof(shared_.later[0]));
    block_.for_panels(
        tile,
        [&](int panel, const auto& at) {
          ptx::tma_load(shared_.later[tile & 1][panel].rows, params_.tma_later, at, loaded);
        },
        first_stream);
    if (!block_.has_tile(tile + 1)) return;
    block_.for_panels(
        tile + 1, [&](int /*panel*/, const auto& at) { ptx::tma_prefetch(params_.tma_later, at); },
        first_stream);
  }

  HF_DEVICE void prefetch_coefficients(int tile) const {
    const int lane = gpu::unhoisted_lane_index();
    const int token = block_.first_token(tile) + lane / 4;
    if (token >= params_.token_count) return;
    if (lane % 4 == 0) ptx::prefetch_l2(block_.gate_parts(token) + block_.column_tile);
    if (block_.column_tile == 0) block_.for_coefficients(tile, ptx::prefetch_l2);
  }

  const Block<C>& block_;
  const Params& params_;
  SharedStorage<C>& shared_;
};

}  // namespace hyperfuse::mhc::sm90::backward
