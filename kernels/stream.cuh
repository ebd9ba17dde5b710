/* Decode for the smallest batches, on Hopper. With so few blocks a warp has its scheduler to
 * itself, and every instruction adds to the time. So two more warps do all the copying: one of the
 * weights, in bulk and without waiting for the kernel ahead, and one of the inputs. */
#pragma once

#include "kernels/decode.cuh"

template <class Decoder, int UNITS, int STAGES>
struct Stream : Decode<Decoder, 1, 1, UNITS, STAGES> {
    using Base = Decode<Decoder, 1, 1, UNITS, STAGES>;
    using Base::Base;
    static constexpr int THREADS = Base::THREADS + 64;
    static_assert(Base::ROW_PIECES <= 32, "a warp copies a row's part of a stage at once");

    struct Shared : Base::Shared {
        Barrier full[STAGES], empty[STAGES];
    };

    MOE4_DEVICE Shared &ring() const {
        return static_cast<Shared &>(this->shared);
    }

    MOE4_DEVICE void stream_weights() const {
        uint32_t bytes = 16 * Base::BLOCK_TILES * this->unit_pieces();
        uint64_t policy = evict_first_policy();
        const uint4 *from = this->weights;
        RingCursor at;
#pragma unroll 1
        for (int left = this->product.packed.units; left > 0; left -= UNITS, at.advance(STAGES)) {
            ring().empty[at.slot].wait(at.parity ^ 1);
            ring().full[at.slot].arrive_expecting(min(left, UNITS) * bytes);
#pragma unroll
            for (int unit = 0; unit < UNITS; unit++, from += MOE4_PANEL_TILES * this->unit_pieces())
                if (unit < left)
                    copy_bulk(ring().weights[at.slot] + unit * bytes / 16, from, bytes,
                              ring().full[at.slot], policy);
        }
    }

    /* Columns past K are zeros, like the weights there. */
    MOE4_DEVICE void stream_inputs() const {
        const moe4_product &product = this->product;
        int piece = threadIdx.x % 32;
        const uint16_t *rows[Base::ROUTES];
#pragma unroll
        for (int row = 0; row < Base::ROUTES; row++)
            rows[row] = row < this->count ? this->input_of(row) : nullptr;
        wait_for_previous_kernel();
        RingCursor at;
#pragma unroll 1
        for (int unit = 0; unit < product.packed.units; unit += UNITS, at.advance(STAGES)) {
            int column = unit * MOE4_UNIT_COLUMNS + 8 * piece;
            bool padding = column >= product.packed.columns;
            ring().empty[at.slot].wait(at.parity ^ 1);
#pragma unroll
            for (int row = 0; row < Base::ROUTES; row++)
                if (row < this->count && piece < Base::ROW_PIECES)
                    copy_16(&ring().inputs[at.slot][row][piece], rows[row] + (padding ? 0 : column),
                            padding);
            ring().full[at.slot].hold_for_copies();
            ring().full[at.slot].arrive();
        }
        wait_for_all_copies();
    }

    MOE4_DEVICE void multiply_stream() {
        TileScaling scaling[1];
        this->load_scaling(scaling);
        wait_for_previous_kernel();
        float sums[1][1][4] = {};
        RingCursor at;
#pragma unroll 1
        for (int left = this->product.packed.units; left > 0; left -= UNITS, at.advance(STAGES)) {
            ring().full[at.slot].wait(at.parity);
            this->multiply_stage(sums, at.slot, left);
            ring().empty[at.slot].arrive();
        }
        this->store_all(sums, scaling);
    }

    MOE4_DEVICE void run(const moe4_routes &routes, bool routes_are_final) {
        if (threadIdx.x < STAGES) {
            ring().full[threadIdx.x].init(1 + 32);
            ring().empty[threadIdx.x].init(Base::THREADS);
            fence_async_proxy();
        }
        if (!this->find_work(routes, routes_are_final))
            return;
        this->list_routes(routes);
        __syncthreads();
        int warp = uniform(threadIdx.x / 32);
        if (warp < Base::WARPS)
            multiply_stream();
        else if (warp > Base::WARPS)
            stream_inputs();
        else if (is_elected())
            stream_weights();
    }
};
