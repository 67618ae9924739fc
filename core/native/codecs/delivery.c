#include "codecs/delivery.h"

size_t delivery_input_size(const Delivery *delivery) { return delivery->input_size; }
size_t delivery_output_size(const Delivery *delivery) { return delivery->output_size; }

int64_t delivery_factor(const Delivery *delivery, int axis) {
    return axis < delivery->rank ? delivery->factors[axis] : 1;
}

bool deliver_part(
    const Delivery *delivery, const View *from, const View *to, bool streams, Fault *fault
) {
    if (!count_elements(from)) return true;
    if (delivery->reduction) return reduce_view(delivery, from, to, streams, fault);
    if (delivery->cast) return cast_view(delivery, from, to, streams, fault);
    copy_view(delivery->input_size, from, to, streams);
    return true;
}

bool deliver(const Delivery *delivery, const View *from, const View *to, Fault *fault) {
    return deliver_part(delivery, from, to, is_far_flung(to), fault);
}
