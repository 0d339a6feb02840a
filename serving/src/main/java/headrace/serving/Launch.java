package headrace.serving;

import headrace.wlm.settings.Setting;
import java.util.List;

/** The frontend's one argument, as JSON. The {@code headrace} command parses the user's flags into it. */
record Launch(List<String> models, String host, int port, List<Setting> settings, String python) {}
